"""Groups records by test images and threat (`BenchmarkResults`), model (`ModelResults`) and seed (`SeedResults`)."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import compress
from statistics import fmean

import numpy as np

from epsbench.analysis.diagnostics import Flag, compute_flags, covers_threat_radius, is_single_step
from epsbench.analysis.statistics import Estimate
from epsbench.core.manifests import get_defense_manifest
from epsbench.core.records import DataInfo, Evaluation, ModelInfo, Record, Training
from epsbench.core.threats import Threat

type AttackProtocol = tuple[tuple[str, int, int], ...]  # The label, version and image count of each attack.


@dataclass(frozen=True)
class WorstCase:
    """The per-image worst case over all attacks. `is_robust` has one element for each of `image_indices`."""

    image_indices: list[int]
    is_robust: np.ndarray
    accuracy: float

    @cached_property
    def robust_indices(self) -> list[int]:
        return list(compress(self.image_indices, self.is_robust.tolist()))


@dataclass(frozen=True)
class SeedResults:
    """The evaluations of one set of weights under one threat and seed."""

    model: ModelInfo
    seed: int
    evaluations: list[Evaluation]
    training: Training | None

    @cached_property
    def _flags_by_object_id(self) -> dict[int, list[Flag]]:
        return {id(evaluation): compute_flags(evaluation, self.evaluations) for evaluation in self.evaluations}

    def get_flags(self, evaluation: Evaluation) -> list[Flag]:
        return self._flags_by_object_id[id(evaluation)]

    def get_warnings(self, evaluation: Evaluation) -> list[str]:
        return [flag.text for flag in self.get_flags(evaluation) if flag.is_unreliable]

    def find_largest_evaluation(self, label: str, source_name: str | None = None) -> Evaluation | None:
        matches = (
            evaluation
            for evaluation in self.evaluations
            if evaluation.label == label and (evaluation.source.name if evaluation.source else None) == source_name
        )
        return max(matches, key=lambda evaluation: evaluation.n, default=None)

    @cached_property
    def _evaluations_at_threat_radius(self) -> list[Evaluation]:
        return [each for each in self.evaluations if each.role_traits.is_upper_bound and covers_threat_radius(each)]

    @cached_property
    def strongest_white_box(self) -> Evaluation | None:
        """The evaluation that determines the images and the reliability of the worst case.

        It is a multi-step attack if there is one, else a single-step attack, else a sweep. Black-box and transfer
        attacks never yield a worst case by themselves.
        """
        white_box = [evaluation for evaluation in self.evaluations if evaluation.role_traits.is_white_box]
        candidates = (
            [evaluation for evaluation in white_box if not is_single_step(evaluation)]
            or white_box
            or [each for each in self._evaluations_at_threat_radius if each.role_traits.has_many_radii]
        )
        return min(candidates, key=lambda each: (-each.n, each.accuracy(), bool(self.get_warnings(each))), default=None)

    @cached_property
    def worst_case(self) -> WorstCase | None:
        if (strongest := self.strongest_white_box) is None:
            return None
        misclassified_indices = {
            index
            for evaluation in self._evaluations_at_threat_radius
            for index in set(evaluation.outcome.image_indices).difference(evaluation.survivors())
        }
        is_robust = np.array([index not in misclassified_indices for index in strongest.outcome.image_indices])
        # A stochastic model has no fixed result on an image, only an expected accuracy under each attack.
        accuracy = float(is_robust.mean()) if strongest.outcome.expected_correct is None else strongest.accuracy()
        return WorstCase(list(strongest.outcome.image_indices), is_robust, accuracy)

    @property
    def worst_case_flags(self) -> list[Flag]:
        flags = self.get_flags(self.strongest_white_box) if self.strongest_white_box else []
        texts = list(self.training.flags) if self.training else []
        if self.training and self.training.threat not in (None, self.evaluations[0].threat):
            texts.append(f"trained under {self.training.threat}")
        return [*flags, *(Flag(text, is_unreliable=False) for text in texts)]

    @property
    def is_reliable(self) -> bool:
        return self.strongest_white_box is not None and not self.get_warnings(self.strongest_white_box)

    @property
    def protocol(self) -> AttackProtocol:
        attacks = (each for each in self._evaluations_at_threat_radius if each.role_traits.perturbs_images)
        return tuple(sorted({(evaluation.label, evaluation.attack.version, evaluation.n) for evaluation in attacks}))

    def estimate_class_accuracies(self) -> dict[int, Estimate]:
        clean = self.find_largest_evaluation("clean")
        if not (clean and clean.outcome.labels and self.worst_case):
            return {}
        label_by_index = dict(zip(clean.outcome.image_indices, clean.outcome.labels, strict=True))
        labels = np.array([label_by_index[index] for index in self.worst_case.image_indices])
        robust_counts, image_counts = Counter(labels[self.worst_case.is_robust].tolist()), Counter(labels.tolist())
        return {label: Estimate([robust_counts[label] / count], count) for label, count in sorted(image_counts.items())}


@dataclass(frozen=True)
class ModelResults:
    """The results of the models that differ only in their seed."""

    name: str
    seeds: list[SeedResults]

    @property
    def scale(self) -> str:
        return self.seeds[0].model.scale

    @property
    def trainings(self) -> list[Training]:
        return [seed.training for seed in self.seeds if seed.training]

    @property
    def is_reliable(self) -> bool:
        return all(seed.is_reliable for seed in self.seeds)

    def find_evaluations(self, label: str, source_name: str | None = None) -> list[tuple[SeedResults, Evaluation]]:
        """Return each seed's evaluation of attack `label`, omitting those with fewer images than the largest."""
        pairs = [
            (seed, evaluation)
            for seed in self.seeds
            if (evaluation := seed.find_largest_evaluation(label, source_name))
        ]
        return [(seed, evaluation) for seed, evaluation in pairs if evaluation.n == max(other.n for _, other in pairs)]

    def estimate_accuracy(
        self, label: str, source_name: str | None = None, radius: Fraction | None = None
    ) -> Estimate | None:
        """Return the accuracy under attack `label` at `radius`, which defaults to the threat's radius."""
        evaluations = [
            evaluation
            for _, evaluation in self.find_evaluations(label, source_name)
            if (evaluation.threat.eps if radius is None else radius) in evaluation.radii
        ]
        return Estimate([each.accuracy(radius) for each in evaluations], evaluations[0].n) if evaluations else None

    def list_image_results(self, label: str | None) -> list[tuple[Sequence[int], list[int], float]]:
        """Return each seed's images, robust images and accuracy under attack `label`, or in the worst case if None."""
        if label:
            return [
                (each.outcome.image_indices, each.survivors(), each.accuracy())
                for _, each in self.find_evaluations(label)
            ]
        worst_cases = [seed.worst_case for seed in self.seeds if self.worst_case]
        return [(each.image_indices, each.robust_indices, each.accuracy) for each in worst_cases if each]

    def estimate_on_images(self, label: str | None, indices: frozenset[int]) -> Estimate | None:
        """Return the accuracy on `indices`, a subset of every seed's images. `label` is None for the worst case."""
        accuracies = [
            accuracy if len(all_indices) == len(indices) else len(indices.intersection(robust)) / len(indices)
            for all_indices, robust, accuracy in self.list_image_results(label)
        ]
        return Estimate(accuracies, len(indices)) if accuracies else None

    def estimate_curve(self, label: str) -> dict[Fraction, Estimate]:
        """Return the accuracy under the sweep `label` at each of its radii, in ascending order."""
        radii = sorted({radius for _, evaluation in self.find_evaluations(label) for radius in evaluation.radii})
        return {radius: estimate for radius in radii if (estimate := self.estimate_accuracy(label, radius=radius))}

    def estimate_class_accuracies(self) -> dict[int, Estimate]:
        """Return the worst-case accuracy of each class index, or an empty dict unless every seed has it."""
        by_seed = [seed.estimate_class_accuracies() for seed in self.seeds]
        if not (self.worst_case and all(by_seed)):
            return {}
        return {
            label: Estimate([estimates[label].mean for estimates in by_seed], estimate.image_count)
            for label, estimate in by_seed[0].items()
        }

    def collect_flags(self, label: str, source_name: str | None = None) -> list[Flag]:
        pairs = self.find_evaluations(label, source_name)
        return list(dict.fromkeys(flag for seed, evaluation in pairs for flag in seed.get_flags(evaluation)))

    def collect_worst_case_flags(self) -> list[Flag]:
        return list(dict.fromkeys(flag for seed in self.seeds for flag in seed.worst_case_flags))

    @cached_property
    def protocol(self) -> AttackProtocol | None:
        """The protocol that all seeds have in common, or None if their protocols differ."""
        protocols = {seed.protocol for seed in self.seeds}
        return protocols.pop() if len(protocols) == 1 else None

    @cached_property
    def worst_case(self) -> Estimate | None:
        worst_cases = [seed.worst_case for seed in self.seeds if seed.worst_case]
        if not (worst_cases and self.protocol):
            return None
        return Estimate([worst_case.accuracy for worst_case in worst_cases], len(worst_cases[0].image_indices))

    def compute_training_cost(self) -> tuple[float, float] | tuple[None, None]:
        """Return the mean seconds and forward plus backward passes of training, or two Nones for an external model."""
        if not (costs := [training.cost for training in self.trainings]):
            return None, None
        return fmean(cost.seconds for cost in costs), fmean(
            cost.forward_passes + cost.backward_passes for cost in costs
        )

    def compute_relative_epoch_time(self, trainings: list[Training]) -> float | None:
        """Return the epoch time relative to the natural `trainings` of the same scale and hardware, if any."""
        machine = self.trainings[0].machine
        references = [
            training
            for training in trainings
            if training.defense.name == get_defense_manifest().natural_defense
            and training.model.scale == self.scale
            and (training.machine.device, training.machine.threads) == (machine.device, machine.threads)
        ]
        return compute_epoch_seconds(self.trainings) / compute_epoch_seconds(references) if references else None

    def compute_attack_cost(self, label: str) -> tuple[float, ...]:
        """Return the mean seconds, forward passes and backward passes of attack `label`, or () if it did not run."""
        costs = [each.outcome.cost for seed in self.seeds for each in seed.evaluations if each.label == label]
        rows = [(cost.seconds, cost.forward_passes, cost.backward_passes) for cost in costs]
        return tuple(fmean(column) for column in zip(*rows, strict=True))


def compute_epoch_seconds(trainings: list[Training]) -> float:
    return fmean(training.seconds_per_epoch for training in trainings)


@dataclass(frozen=True)
class BenchmarkResults:
    """The results of all models on the same test images under the same threat."""

    data: DataInfo
    threat: Threat
    models: list[ModelResults]

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        return [evaluation for model in self.models for seed in model.seeds for evaluation in seed.evaluations]

    @cached_property
    def _class_names(self) -> list[str]:
        return next((evaluation.class_names for evaluation in self.evaluations if evaluation.class_names), [])

    def get_class_name(self, index: int) -> str:
        return self._class_names[index] if index < len(self._class_names) else str(index)

    def list_labels(self, *roles: str) -> list[str]:
        """Return the labels of the attacks with one of `roles`: clean first, then by forward passes per image."""
        costs: dict[str, list[float]] = defaultdict(list)
        for evaluation in self.evaluations:
            if evaluation.role in roles:
                costs[evaluation.label].append(evaluation.outcome.cost.forward_passes / evaluation.n)
        return sorted(costs, key=lambda label: (label != "clean", max(costs[label]), label))

    def list_source_names(self, label: str) -> list[str]:
        """Return the source models of the transfer attack `label`: first those that are not also targets."""
        model_indices = {model.name: index for index, model in enumerate(self.models)}
        names = {each.source.name for each in self.evaluations if each.label == label and each.source}
        return sorted(names, key=lambda name: (model_indices.get(name, -1), name))

    def find_common_images(self, labels: Iterable[str | None]) -> frozenset[int]:
        """Return the images that every result of `labels` has. A None is the worst case."""
        index_sets = [
            frozenset(indices)
            for label in labels
            for model in self.models
            for indices, _, _ in model.list_image_results(label)
        ]
        return frozenset.intersection(*index_sets) if index_sets else frozenset()

    def compare_attacks(self, label: str, reference_label: str) -> tuple[int, int, int]:
        """Count the (model, image) pairs that both attacks ran on, and those where only the first or second succeeded.

        Attacks are compared image by image, since their accuracies are often measured on different numbers of images.
        """
        pair_count = only_attack_count = only_reference_count = 0
        for seed, evaluation in (pair for model in self.models for pair in model.find_evaluations(label)):
            reference = seed.find_largest_evaluation(reference_label)
            if reference and evaluation.outcome.expected_correct is None:
                common_indices = set(evaluation.outcome.image_indices).intersection(reference.outcome.image_indices)
                robust, reference_robust = (
                    common_indices.intersection(each.survivors()) for each in (evaluation, reference)
                )
                pair_count += len(common_indices)
                only_attack_count += len(reference_robust - robust)
                only_reference_count += len(robust - reference_robust)
        return pair_count, only_attack_count, only_reference_count


def group_records(records: Iterable[Record]) -> list[BenchmarkResults]:
    """Group `records`. Benchmarks, models and seeds are in the order of their first evaluation."""
    trainings: dict[tuple[str, str], Training] = {}
    tree: dict[tuple[DataInfo, Threat], dict[tuple[str, str], dict[tuple[int, ModelInfo], list[Evaluation]]]] = {}
    for record in records:
        if isinstance(record, Training):
            trainings[record.id, record.model.fingerprint] = record
        else:
            families = tree.setdefault((record.data, record.threat), {})
            seeds = families.setdefault((record.model.name, record.model.family), {})
            seeds.setdefault((record.seed, record.model), []).append(record)
    benchmarks = []
    for (data, threat), families in tree.items():
        models = [
            ModelResults(
                name,
                [
                    SeedResults(model, seed, evaluations, trainings.get((model.training or "", model.fingerprint)))
                    for (seed, model), evaluations in seeds.items()
                ],
            )
            for (name, _), seeds in families.items()
        ]
        benchmarks.append(BenchmarkResults(data, threat, [_disambiguate_name(model, models) for model in models]))
    return benchmarks


def _disambiguate_name(model: ModelResults, models: list[ModelResults]) -> ModelResults:
    """If several `models` have the name of `model`, append its scale or, if that is ambiguous too, its digest."""
    scales = [other.scale for other in models if other.name == model.name]
    suffix = model.scale if scales.count(model.scale) == 1 else model.seeds[0].model.family[:6]
    return model if len(scales) == 1 else replace(model, name=f"{model.name} ({suffix})")
