"""The baseline file of `bench check`: a request, and the accuracies that a rerun of it must reproduce."""

import math
from collections import defaultdict
from statistics import fmean, stdev
from typing import Any, Literal

from pydantic import Field

from epsbench.analysis.results import RunResults
from epsbench.core.files import compute_digest
from epsbench.core.records import Evaluation
from epsbench.core.threats import format_radius
from epsbench.core.versioned_file import FrozenModel, VersionedFile
from epsbench.planning.cache_keys import PluginClasses, list_protocols
from epsbench.reporting.table_format import format_machine

_TOLERANCE_DEVIATIONS = 4


class BaselineEntry(FrozenModel):
    """The results of one evaluation at one radius, over all seeds. The field names are stored JSON keys.

    Attributes:
        protocol: A digest of the attack's version and settings, the images, and a trained model's defense and recipe.
        n: The number of images.
        fixed: A digest of the weights, or None if the run trains a model of this evaluation.
        survivors: The indices of the first seed's robust images, if the weights are fixed and the model deterministic.
        doubts: The reliability warnings of all seeds.
        earlier_protocols: The protocol with each comparable earlier version of the attack. It is not stored.
        is_attack: Whether the evaluation searches for adversarial examples. It is not stored.
    """

    model: str
    attack: str
    protocol: str
    n: int
    accuracies: list[float]
    fixed: str | None = None
    survivors: list[int] | None = None
    doubts: list[str] = []
    earlier_protocols: list[str] = Field(default=[], exclude=True)
    is_attack: bool = Field(default=True, exclude=True)

    @property
    def mean(self) -> float:
        return fmean(self.accuracies)

    @property
    def tolerance(self) -> float:
        """The largest accepted difference between the accuracy of one run and `mean`.

        A few seeds can agree by chance, so the standard deviation is at least one image or half the binomial error.
        """
        min_deviation = max(1 / self.n, math.sqrt(self.mean * (1 - self.mean) / self.n) / 2)
        deviation = stdev(self.accuracies) if len(self.accuracies) > 1 else 2 * min_deviation
        return _TOLERANCE_DEVIATIONS * max(min_deviation, deviation)


class Baseline(VersionedFile):
    """A baseline file. The paths in `request` are relative to it, and `floors` holds the minimum accuracies."""

    kind: Literal["baseline"] = "baseline"
    request: dict[str, Any]
    machine: str
    floors: dict[str, float] = {}
    cells: dict[str, BaselineEntry]


def describe_machines(results: RunResults) -> str:
    machines = (record.machine for record in results.records)
    return "; ".join(sorted({f"{format_machine(machine)}, torch {machine.versions['torch']}" for machine in machines}))


def collect_entries(results: RunResults, classes: PluginClasses) -> dict[str, BaselineEntry]:
    """Return an entry for each evaluation and radius of `results`, by the name that baselines store it under."""
    trainings = {record.id: record for record in results.training_records}
    seed_entries: dict[str, list[BaselineEntry]] = defaultdict(list)
    for _, seed in sorted(results.iterate_seeds(), key=lambda pair: pair[1].seed):
        for evaluation in seed.evaluations:
            models = [model for model in (evaluation.model, evaluation.source) if model]
            model_trainings = [trainings.get(model.training or "") for model in models]
            protocol, *earlier_protocols = list_protocols(evaluation, model_trainings, classes)
            has_fixed_weights = not any(model.training for model in models)
            weights_digest = compute_digest([model.weights_sha256 for model in models])[:16]
            is_deterministic = has_fixed_weights and evaluation.outcome.expected_correct is None
            for radius in evaluation.radii:
                seed_entries[_format_entry_name(evaluation, format_radius(radius))].append(
                    BaselineEntry(
                        model=evaluation.model.name,
                        attack=evaluation.label,
                        protocol=protocol,
                        earlier_protocols=earlier_protocols,
                        is_attack=evaluation.role_traits.perturbs_images and evaluation.role_traits.is_upper_bound,
                        n=evaluation.n,
                        accuracies=[evaluation.accuracy(radius)],
                        fixed=weights_digest if has_fixed_weights else None,
                        survivors=evaluation.survivors(radius) if is_deterministic else None,
                        doubts=seed.get_warnings(evaluation),
                    )
                )
    return {
        name: entries[0].model_copy(
            update={
                "accuracies": [entry.mean for entry in entries],
                "doubts": list(dict.fromkeys(warning for entry in entries for warning in entry.doubts)),
            }
        )
        for name, entries in seed_entries.items()
    }


def _format_entry_name(evaluation: Evaluation, radius_text: str) -> str:
    name = f"{evaluation.model.name}, {evaluation.threat}: {evaluation.label}"
    if evaluation.source:
        name += f" from {evaluation.source.name}"
    return f"{name} at {radius_text}" if evaluation.role_traits.has_many_radii else name
