"""The results of a run, and the rows that `--json` and `Results.frame` derive from them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epsbench.analysis.corruptions import get_corruption_cell, score_corruptions
from epsbench.analysis.grouping import BenchmarkResults, SeedResults, group_records
from epsbench.analysis.radii import compute_mean_certified_radius, compute_median_radius
from epsbench.analysis.rankings import Ranking, compute_rankings
from epsbench.analysis.statistics import compute_wilson_interval
from epsbench.analysis.unions import ModelUnion, compute_unions
from epsbench.core.corruptions import MEAN_LABEL
from epsbench.core.errors import InputError, make_unknown_name_error
from epsbench.core.records import Evaluation, Record, Training

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class RunResults:
    """The records of a run.

    Attributes:
        failures: The error message of each failed job, by job name.
        gaps: The names of the requested evaluations that have no record.
        paused: Whether the time limit ended the run.
        examples: The files of adversarial examples that the run saved.
    """

    records: list[Record]
    failures: dict[str, str] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    paused: bool = False
    examples: list[Path] = field(default_factory=list)

    @cached_property
    def benchmarks(self) -> list[BenchmarkResults]:
        return group_records(self.records)

    @cached_property
    def rankings(self) -> list[Ranking]:
        return compute_rankings(self.benchmarks)

    @property
    def training_records(self) -> list[Training]:
        return [record for record in self.records if isinstance(record, Training)]

    def iterate_seeds(self) -> Iterator[tuple[BenchmarkResults, SeedResults]]:
        return (
            (benchmark, seed) for benchmark in self.benchmarks for model in benchmark.models for seed in model.seeds
        )

    @cached_property
    def cells(self) -> list[dict[str, Any]]:
        """One row for each model, attack, radius and seed."""
        return [
            row
            for _, seed in self.iterate_seeds()
            for rows in (*(_build_evaluation_rows(seed, each) for each in seed.evaluations), _build_mean_rows(seed))
            for row in rows
        ]

    @cached_property
    def headlines(self) -> list[dict[str, Any]]:
        """One row with the per-image worst case for each model and seed that has a white-box evaluation."""
        return [
            {
                **_build_common_fields(
                    seed, benchmark.threat.norm, benchmark.threat.radius, len(worst.image_indices), worst.accuracy
                ),
                "survivors": worst.robust_indices,
                "reliable": seed.is_reliable,
                "per_class": {label: estimate.mean for label, estimate in seed.estimate_class_accuracies().items()},
            }
            for benchmark, seed in self.iterate_seeds()
            if (worst := seed.worst_case)
        ]

    @cached_property
    def model_unions(self) -> list[ModelUnion]:
        return compute_unions(self.benchmarks)

    @property
    def unions(self) -> list[dict[str, Any]]:
        """One row for each model and seed that has a worst case under several norms."""
        return [
            {
                "model": union.seed.model.name,
                "seed": union.seed.seed,
                "threats": [{"norm": threat.norm, "eps": threat.radius} for threat in union.members],
                "n": (image_count := len(union.image_indices)),
                "survivors": (robust_indices := union.list_robust_indices()),
                "accuracy": len(robust_indices) / image_count,
                "interval": list(compute_wilson_interval(len(robust_indices) / image_count, image_count)),
                "reliable": union.is_reliable,
            }
            for model in self.model_unions
            for union in model.seeds
        ]

    @property
    def trainings(self) -> list[dict[str, Any]]:
        return [
            {
                "model": record.model.name,
                "seed": record.seed,
                "epochs": len(record.history),
                "kept_epoch": record.kept_epoch,
                "seconds_per_epoch": record.seconds_per_epoch,
                "forward_passes": record.cost.forward_passes,
                "backward_passes": record.cost.backward_passes,
                "weights_sha256": record.model.weights_sha256,
                "weights": f"trainings/{record.id}/weights.safetensors",
                "settings": record.defense.settings,
                "flags": record.flags,
            }
            for record in self.training_records
        ]

    def accuracy(self, attack: str | None = None, model: str | None = None) -> float:
        """Return the accuracy of `model` under `attack`, or its per-image worst case if `attack` is None.

        Under several norms, the worst case is their union. `model` may be omitted if the run has only one.
        Raise InputError unless exactly one result matches.
        """
        rows = (
            self.unions or self.headlines if attack is None else [row for row in self.cells if row["attack"] == attack]
        )
        if attack and not rows:
            raise make_unknown_name_error("attack", attack, {row["attack"] for row in self.cells})
        rows = [row for row in rows if model in (None, row["model"])]
        if len(rows) != 1:
            raise InputError(
                f"{len(rows)} results match attack={attack!r} and model={model!r}; "
                "name one model, or use .frame() for seeds, radii and sources"
            )
        return rows[0]["accuracy"]

    def frame(self) -> pd.DataFrame:
        """Return `cells` as a DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.cells)

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "cells": self.cells,
            "headlines": self.headlines,
            "unions": self.unions,
            "trainings": self.trainings,
            "failures": self.failures,
            "gaps": self.gaps,
            "complete": not (self.gaps or self.failures),
            "examples": [str(path) for path in self.examples],
        }


def _build_common_fields(seed: SeedResults, norm: str, eps: float, image_count: int, accuracy: float) -> dict[str, Any]:
    return {
        "model": seed.model.name,
        "seed": seed.seed,
        "norm": norm,
        "eps": eps,
        "n": image_count,
        "accuracy": accuracy,
        "interval": list(compute_wilson_interval(accuracy, image_count)),
    }


def _build_evaluation_rows(seed: SeedResults, evaluation: Evaluation) -> Iterator[dict[str, Any]]:
    """Yield one row for each radius. A sweep runs one search for all radii, so its cost is divided evenly."""
    cost, radius_count = evaluation.outcome.cost, len(evaluation.radii)
    for index, radius in enumerate(evaluation.radii):
        yield {
            "model": seed.model.name,
            "attack": evaluation.label,
            **({"source": evaluation.source.name} if evaluation.source else {}),
            **_build_common_fields(
                seed, evaluation.threat.norm, float(radius), evaluation.n, evaluation.accuracy(radius)
            ),
            "survivors": evaluation.survivors(radius),
            "reliable": not seed.get_warnings(evaluation),
            "flags": [flag.text for flag in seed.get_flags(evaluation)],
            "backend": evaluation.backend,
            "seconds": cost.seconds / radius_count,
            "forward_passes": (cost.forward_passes + index) // radius_count,
            "backward_passes": (cost.backward_passes + index) // radius_count,
            **_build_role_fields(evaluation),
        }


def _build_role_fields(evaluation: Evaluation) -> dict[str, Any]:
    traits, outcome = evaluation.role_traits, evaluation.outcome
    if traits.is_corruption:
        return dict(zip(("corruption", "severity"), get_corruption_cell(evaluation), strict=True))
    if traits.is_certificate:
        return {"certified_radii": outcome.certified_radii, "mean_radius": compute_mean_certified_radius(evaluation)}
    if traits.has_targets:
        return {"success_rate": outcome.success_rate}
    if outcome.distances is not None:
        return {"distances": outcome.distances, "median_radius": compute_median_radius(evaluation)}
    return {"median_radius": compute_median_radius(evaluation)} if traits.has_many_radii else {}


def _build_mean_rows(seed: SeedResults) -> Iterator[dict[str, Any]]:
    """Yield the mean over the corruptions of `seed`, if it has any. The cells already hold its cost."""
    if score := score_corruptions(seed):
        first = next(iter(score.evaluations.values()))
        yield {
            "model": seed.model.name,
            "attack": MEAN_LABEL,
            **_build_common_fields(seed, first.threat.norm, first.threat.radius, score.image_count, score.accuracy),
            "survivors": None,
            "reliable": not any(flag.is_unreliable for flag in score.flags),
            "flags": [flag.text for flag in score.flags],
            "backend": first.backend,
            **{"seconds": 0.0, "forward_passes": 0, "backward_passes": 0},
            "mce": score.mce,
        }
