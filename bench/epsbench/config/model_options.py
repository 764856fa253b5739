"""Combines --model, --weights, --arch, --mean and --std with the models of a study or a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from epsbench.core.errors import InputError
from epsbench.models.loading.spec import ZOO_NAMES, ModelSpec

type Fields = dict[str, Any]


@dataclass(frozen=True)
class ModelOptions:
    sources: list[str]
    weights: list[str]
    arch: str | None
    """The architecture for weights that have no source."""
    is_arch_trained: bool
    """Whether --arch also names the architecture of defenses, and so does not imply that a file is for it."""
    shared_fields: Fields
    """The explicit values of `mean`, `std`, `weights_key` and `surrogate`, for every model that accepts them."""

    def build_specs(self, base: list[ModelSpec]) -> list[ModelSpec]:
        """Return the run's models. A model that replaces one of `base` keeps the settings that no option changes."""
        if self.sources or not base:
            models = [_inherit_settings(model, base) for model in self._pair_weights()]
        else:
            models = self._replace_weights(base)
        for key, value in self.shared_fields.items():
            recipients = [model for model in models if model.get("weights")]
            if key == "surrogate":
                recipients = models
            elif key != "weights_key":
                recipients = [model for model in models if not _is_from_zoo(model)] or recipients
            if not recipients:
                option = f"--{key.replace('_', '-')}"
                reason = "; a zoo's models define their own" if key in ("mean", "std") else ""
                raise InputError(f"no model in this run accepts {option}{reason}")
            for model in recipients:
                model[key] = value
        return _distinguish_labels([ModelSpec.parse(model, "model") for model in models])

    def _pair_weights(self) -> list[Fields]:
        """Pair --model with --weights by name, and in order where that contradicts no name."""
        models: list[Fields] = [{"name": name, "source": source} for name, source in map(_split_name, self.sources)]
        files: list[Fields] = []
        for name, path in map(_split_name, self.weights):
            match = next((model for model in models if name and name in (model["name"], _get_label(model))), None)
            if match is None:
                files.append({"name": name, "weights": path})
            elif match.setdefault("weights", path) != path:
                raise InputError(f"--weights names the model {name!r} twice")
            else:
                match["name"] = name
        unpaired = [model for model in models if "weights" not in model]
        if not files or not unpaired or (self.arch and not self.is_arch_trained):
            return [*models, *(file | {"arch": self.arch} for file in files)]
        if len(models) == 1 and (len(files) > 1 or not models[0]["name"]):
            return [models[0] | file for file in files]
        pairs = list(zip(unpaired, files, strict=False))
        has_conflicting_pair = any(model["name"] and file["name"] for model, file in pairs)
        has_names_on_both_sides = any(file["name"] for file in files) and any(model["name"] for model in unpaired)
        if has_conflicting_pair or (len(files) > 1 and has_names_on_both_sides):
            raise _make_unmatched_error([file["name"] for file in files], [_get_label(model) for model in unpaired])
        if len(files) != len(unpaired):
            raise InputError(
                "the pairing of --weights with --model is ambiguous; write --model NAME=... --weights NAME=..."
            )
        for model, file in pairs:
            model.update(file, name=model["name"] or file["name"])
        return models

    def _replace_weights(self, base: list[ModelSpec]) -> list[Fields]:
        """Return the models of `base`, each with the --weights that has its name, or that can only be for it."""
        models = [spec.model_dump(exclude_none=True) for spec in base]
        labels, files = [spec.short_label for spec in base], list(map(_split_name, self.weights))
        updated = models
        if len(base) == 1 and files:
            inherited_name = base[0].name if len(files) == 1 else None
            models = updated = [models[0] | {"name": name or inherited_name, "weights": path} for name, path in files]
        elif files:
            names = [name or Path(path).stem for name, path in files]
            if set(names) - set(labels) or len(set(names)) < len(names):
                raise _make_unmatched_error(names, labels)
            updated = [models[labels.index(name)] for name in names]
            for model, name, (_, path) in zip(updated, names, files, strict=True):
                model.update(name=name, weights=path)
        for model in updated:
            if self.arch and not self.is_arch_trained and (files or not model.get("source")):
                model.update(arch=self.arch, source=None)
        return models


def _distinguish_labels(specs: list[ModelSpec]) -> list[ModelSpec]:
    """Name the unnamed `specs` whose labels are equal by the shortest ends of their paths that differ."""
    named = list(specs)
    for label in {spec.label for spec in specs}:
        indices = [index for index, spec in enumerate(specs) if spec.label == label and not spec.name]
        paths = [Path(specs[index].weights or specs[index].source or "").parts for index in indices]
        if len(indices) > 1 and len(set(paths)) == len(paths):
            length = next(size for size in count(1) if len({parts[-size:] for parts in paths}) == len(paths))
            for index, parts in zip(indices, paths, strict=True):
                named[index] = specs[index].model_copy(update={"name": Path(*parts[-length:]).as_posix()})
    return named


def _inherit_settings(model: Fields, base: list[ModelSpec]) -> Fields:
    """Fill in `model` from the spec of `base` that has its name, or else from the only one that has its source."""
    matches = [spec for spec in base if spec.short_label == (model["name"] or _get_label(model))]
    matches = matches or [spec for spec in base if spec.source and _is_same_source(spec.source, model.get("source"))]
    if len(matches) != 1:
        return model
    keys = {"mean", "std"} if not _is_from_zoo(model) else set()
    if _is_same_source(matches[0].source, model.get("source")) or matches[0].short_label == model["name"]:
        keys |= {"weights", "weights_key", "name"}
    explicit_fields = {key: value for key, value in model.items() if value is not None}
    return matches[0].model_dump(include=keys, exclude_none=True) | explicit_fields


def _is_same_source(first: str | None, second: str | None) -> bool:
    return bool(first and second) and Path(str(first)).resolve() == Path(str(second)).resolve()


def _is_from_zoo(model: Fields) -> bool:
    return (model.get("source") or "").partition(":")[0] in ZOO_NAMES


def _get_label(model: Fields) -> str:
    return ModelSpec.model_construct(**model).short_label


def _make_unmatched_error(names: Sequence[str | None], labels: list[str]) -> InputError:
    unmatched = ", ".join(repr(name) for name in names if name and name not in labels) or "a model twice"
    return InputError(
        f"--weights names {unmatched}, but the models are called {', '.join(map(repr, labels))}; "
        "write --weights NAME=FILE with the name of a model"
    )


def _split_name(text: str) -> tuple[str | None, str]:
    """Split NAME=VALUE, unless the = is part of a path, as in epoch=9.ckpt."""
    name, equals, value = text.partition("=")
    is_path = Path(text).exists() or Path(text.rpartition(":")[0] or text).exists()
    return (name, value) if equals and not is_path else (None, text)
