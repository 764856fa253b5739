"""Finds a model's weights and input normalization in a checkpoint, and accounts for every other tensor in it.

A container is a dictionary of the checkpoint that holds tensors, and is named by its dotted path. A tensor's full name
is that path followed by its local name within the container.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epsbench.core.errors import InputError, make_unknown_name_error
from epsbench.core.torch_files import Placeholder, read_torch_file
from epsbench.models.inspection.normalization import Normalization
from epsbench.models.loading.weights import Weights, WeightsMismatchError, compute_weights_digest, format_names

_WRAPPER_NAMES = {"module", "_orig_mod"}
_COUNTER_SUFFIXES = ("num_batches_tracked", "n_averaged")
_PREPROCESSING_NAME = re.compile(r"normali[sz]|preproc|whiten|standardi[sz]", re.IGNORECASE)


@dataclass(frozen=True)
class Selection:
    """One set of `weights`, keyed by the model's names, and the input `normalization` that is stored with it.

    `unused_tensors` names the file's other tensors, except training state and other sets of the same weights.
    """

    weights: Weights
    normalization: Normalization | None
    unused_tensors: list[str]


@dataclass(frozen=True)
class _Candidate:
    """The tensors of `container` whose local names consist of `prefix` and a name that the model expects."""

    container: str
    prefix: str
    weights: Weights

    @property
    def key(self) -> str:
        return f"{self.container}.{self.prefix}".strip(".")

    def has_tensor(self, container: str, local_name: str) -> bool:
        has_prefix = container == self.container and local_name.startswith(self.prefix)
        return has_prefix and local_name.removeprefix(self.prefix) in self.weights


class Checkpoint:
    """The tensors of the file at `path`, grouped by container."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._containers: dict[str, Weights] = {}
        # These NumPy arrays and short lists of floats are not weights, but may be a normalizer's constants.
        self._numeric_metadata: Weights = {}
        self._pickled_module_types: dict[str, str] = {}
        self._collect_tensors(read_torch_file(path), "", set())
        if not self._containers:
            type_names = list(self._pickled_module_types.values())
            contents = (
                f"a pickled {type_names[-1]}, which could run code if loaded" if type_names else "no named tensors"
            )
            raise InputError(f"{path} contains {contents}. Save `model.state_dict()` instead")

    def count_matches(self, names: Collection[str]) -> int:
        """Return how many of the state-dict keys `names` the best candidate has."""
        return max(len(candidate.weights) for candidate in self._list_candidates(set(map(_strip_wrappers, names))))

    def select_weights(
        self, names: Collection[str], key: str | None, channel_count: int, unused_prefixes: tuple[str, ...] = ()
    ) -> Selection:
        """Return the set of weights with `names`. Raise InputError for a missing or an unexpected tensor.

        `key` chooses among several sets. Tensors that start with `unused_prefixes` are known to have no effect.
        """
        expected_names = {_strip_wrappers(name): name for name in names if not name.endswith(_COUNTER_SUFFIXES)}
        candidates = list(self._list_candidates(expected_names))
        chosen = self._choose_candidate(candidates, key)
        weight_sets = [candidate for candidate in candidates if len(candidate.weights) >= len(chosen.weights)]
        other_tensors = {
            _join_names(container, local_name): tensor
            for container, tensors in self._containers.items()
            for local_name, tensor in tensors.items()
            if not any(weight_set.has_tensor(container, local_name) for weight_set in weight_sets)
        }
        normalizers = find_normalizers(self._list_possible_constants(other_tensors, weight_sets), channel_count)
        normalization = choose_normalization(
            normalizers, chosen.key, [weight_set.key for weight_set in weight_sets], self.path
        )
        normalizer_names = {name for pair in normalizers for name in pair}

        unexpected_names, unused_names = set(), list(self._pickled_module_types)
        for name in other_tensors:
            local_name = name.removeprefix(f"{chosen.container}.")
            unprefixed_name = local_name.removeprefix(chosen.prefix)
            is_beside_weights = local_name in self._containers[chosen.container] and _is_within(name, chosen.container)
            if name in normalizer_names or (not is_beside_weights and TRAINING_STATE_NAME.search(name)):
                continue
            if not is_beside_weights:
                is_unused = not _PREPROCESSING_NAME.search(name)
            elif TRAINING_STATE_NAME.search(local_name) or unprefixed_name.startswith(unused_prefixes):
                is_unused = True
            else:
                # If `key` names a prefix, the container may also hold another network, such as a teacher.
                is_excluded = bool(key) and not local_name.startswith(chosen.prefix) and key in chosen.prefix.split(".")
                is_unused = is_excluded and _is_part_of_network(name, other_tensors, channel_count)
            if is_unused:
                unused_names.append(name)
            else:
                unexpected_names.add(unprefixed_name)
        self._validate_names(expected_names.keys() - chosen.weights.keys(), unexpected_names)
        return Selection(
            weights={name: chosen.weights[stripped_name] for stripped_name, name in expected_names.items()},
            normalization=normalization,
            unused_tensors=sorted(unused_names),
        )

    def _collect_tensors(self, node: Any, container: str, ancestor_ids: set[int]) -> None:
        if id(node) in ancestor_ids:
            return
        if isinstance(node, Placeholder) and node.is_module:
            self._pickled_module_types[container] = node.type_name
            return
        if isinstance(node, list | tuple):
            if 0 < len(node) <= 4 and all(isinstance(item, float) for item in node):
                self._numeric_metadata[container] = torch.tensor(node)
            node = dict(enumerate(node))
        if isinstance(node, Placeholder) and (array := node.convert_to_tensor()) is not None:
            self._numeric_metadata[container] = array
        if not isinstance(node, Mapping):
            return
        tensors: Weights = {}
        for name, value in node.items():
            if not isinstance(value, Tensor):
                self._collect_tensors(value, _join_names(container, str(name)), ancestor_ids | {id(node)})
            elif str(name).endswith(_COUNTER_SUFFIXES):
                continue
            elif tensors.setdefault(_strip_wrappers(str(name)), value) is not value:
                raise InputError(f"{self.path} contains {name} under two wrapper prefixes; save only one model")
        if tensors:
            self._containers[container] = tensors

    def _list_candidates(self, expected_names: Collection[str]) -> Iterator[_Candidate]:
        # Prefixes are found from the longest name, which is the least likely to be a suffix of another name.
        anchor = max((name for name in expected_names if not name.endswith(_COUNTER_SUFFIXES)), key=len, default="")
        for container, tensors in self._containers.items():
            prefixes = {name.removesuffix(anchor) for name in tensors if f".{name}".endswith(f".{anchor}")}
            for prefix in sorted(prefixes) or [""]:
                group = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
                yield _Candidate(container, prefix, {name: group[name] for name in group if name in expected_names})

    def _choose_candidate(self, candidates: list[_Candidate], key: str | None) -> _Candidate:
        best_candidates = _filter_best_matches(candidates) if key is None else self._filter_by_key(candidates, key)
        if not best_candidates[0].weights:
            # No name matches. The largest container gives the most informative error message.
            return max(best_candidates, key=lambda candidate: len(self._containers[candidate.container]))
        if len({compute_weights_digest(candidate.weights) for candidate in best_candidates}) > 1:
            keys = ", ".join(candidate.key or "(the top level)" for candidate in best_candidates)
            raise InputError(f"{self.path} contains several sets of weights: {keys}. Select one with --weights-key")
        return best_candidates[0]

    def _filter_by_key(self, candidates: list[_Candidate], key: str) -> list[_Candidate]:
        """Return the best matching `candidates` whose key contains `key`, preferring those whose key equals it."""
        key = _strip_wrappers(key) or key
        candidates = [candidate for candidate in candidates if candidate.weights]
        matches = _filter_best_matches([candidate for candidate in candidates if f".{key}." in f".{candidate.key}."])
        if not matches:
            raise make_unknown_name_error(
                f"key in {self.path}:", key, (candidate.key for candidate in candidates if candidate.key)
            )
        return [candidate for candidate in matches if candidate.key == key] or matches

    def _list_possible_constants(self, other_tensors: Weights, weight_sets: list[_Candidate]) -> Weights:
        """Return the values that may be a normalizer's constants, as opposed to the mean and std of a metric.

        Such a value is in the container of a set of weights, is a vector in a dictionary that encloses one, or has a
        name that indicates preprocessing.
        """
        containers = {weight_set.container for weight_set in weight_sets}
        siblings = {_join_names(container, name) for container in containers for name in self._containers[container]}
        return {
            name: tensor
            for name, tensor in (other_tensors | self._numeric_metadata).items()
            if name in siblings
            or _PREPROCESSING_NAME.search(name)
            or (tensor.ndim and any(_is_within(f"{container}.", name.rpartition(".")[0]) for container in containers))
        }

    def _validate_names(self, missing_names: set[str], unexpected_names: set[str]) -> None:
        problems = [
            f"{kind} {format_names(names)}"
            for kind, names in (("missing", missing_names), ("unexpected", unexpected_names))
            if names
        ]
        if problems:
            advice = "" if missing_names else ". Add each unexpected tensor to the model, or remove it from the file"
            raise WeightsMismatchError(f"{self.path} does not match the model: {'; '.join(problems)}{advice}")


def _filter_best_matches(candidates: list[_Candidate]) -> list[_Candidate]:
    max_match_count = max((len(candidate.weights) for candidate in candidates), default=0)
    return [candidate for candidate in candidates if len(candidate.weights) == max_match_count]


def _is_part_of_network(name: str, tensors: Weights, channel_count: int) -> bool:
    """Return whether the module that holds `name` has a tensor that is too large to be a preprocessing constant."""
    if _PREPROCESSING_NAME.search(name):
        return False
    module_path = name.rpartition(".")[0]
    siblings = [tensor for other_name, tensor in tensors.items() if other_name.rpartition(".")[0] == module_path]
    return any(tensor.numel() > channel_count**2 for tensor in siblings)


def _is_within(name: str, container: str) -> bool:
    return not container or name.startswith(f"{container}.")


def _join_names(container: str, name: str) -> str:
    return f"{container}.{name}" if container else name


def _strip_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


# Each normalization is keyed by the names of its mean tensor and its std tensor.
type Normalizers = dict[tuple[str, str], Normalization]

TRAINING_STATE_NAME = re.compile(
    r"(^|[._])(criterion|loss(es)?|metrics?|acc|acc[15]|accuracy|prec[15]|optim\w*|opt|\w*schedul\w*|scaler|amp|"
    r"callbacks|loops|rng|epoch|steps?)([._]|$)",
    re.IGNORECASE,
)
_MEAN_NAME = re.compile(r"(?P<prefix>|.*[._])(?<!running_)(mean|mu)(?P<suffix>s?|_\w+)", re.IGNORECASE)
_STD_NAME = re.compile(r"(?P<prefix>|.*[._])(std|stddev|sigma)(?P<suffix>s?|_\w+)", re.IGNORECASE)


def find_normalizers(tensors: Weights, channel_count: int) -> Normalizers:
    """Return each pair of a per-channel mean and std in `tensors`, such as normalizer.new_mean and .new_std."""

    def index_by_affixes(pattern: re.Pattern[str]) -> dict[tuple[str, str], str]:
        matches = {name: pattern.fullmatch(name) for name in tensors if tensors[name].numel() in (1, channel_count)}
        return {(match["prefix"], match["suffix"]): name for name, match in matches.items() if match}

    mean_names, std_names = index_by_affixes(_MEAN_NAME), index_by_affixes(_STD_NAME)
    normalizers = {}
    for affixes in sorted(mean_names.keys() & std_names.keys()):
        mean_name, std_name = mean_names[affixes], std_names[affixes]
        mean, std = tensors[mean_name].float(), tensors[std_name].float()
        is_other_statistic = TRAINING_STATE_NAME.search(mean_name) or "noise" in mean_name
        if (std > 0).all() and mean.isfinite().all() and not is_other_statistic:
            scale = 255 if mean.max() > 2 else 1  # A mean above 2 is in the units of images in [0, 255].
            normalizers[mean_name, std_name] = Normalization.from_tensors(mean / scale, std / scale)
    return normalizers


def choose_normalization(normalizers: Normalizers, key: str, all_keys: list[str], path: Path) -> Normalization | None:
    """Return the normalizer whose name shares the most leading components with the weights under `key`.

    `all_keys` names every set of weights in the file at `path`. A normalizer that is closer to another set is
    considered only if all of them are.
    """
    depths = {}
    for mean_name, std_name in normalizers:
        depth = _count_shared_components(mean_name, key)
        if all(depth >= _count_shared_components(mean_name, other_key) for other_key in all_keys):
            depths[mean_name, std_name] = depth
    nearest = [names for names, depth in depths.items() if depth == max(depths.values())] or list(normalizers)
    if not all(normalizers[names].is_close(normalizers[nearest[0]]) for names in nearest):
        mean_names = format_names({mean_name for mean_name, _ in nearest})
        raise InputError(f"{path} contains several different input normalizations ({mean_names}); keep only one")
    return normalizers[nearest[0]] if nearest else None


def _count_shared_components(name: str, key: str) -> int:
    """Return the index of the first component in which `name` differs from `key`, or else the length of `key`."""
    pairs = zip(name.split("."), key.split("."), strict=False)
    return next((index for index, (left, right) in enumerate(pairs) if left != right), key.count(".") + 1)
