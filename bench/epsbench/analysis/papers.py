"""Loads `studies/papers/*.toml`, and tests each paper's claims against measured results.

A file holds the published accuracies and the claims of one paper. Models are identified by their name in a report,
attacks by their label, and accuracies are in percent.
"""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from epsbench.analysis.grouping import BenchmarkResults, ModelResults
from epsbench.analysis.statistics import SIGNIFICANCE_LEVEL, compute_paired_p_value
from epsbench.core.versioned_file import FrozenModel


class Claim(FrozenModel):
    """States that model `better` is more robust than model `worse`. Only a transfer claim names source models."""

    better: str
    worse: str
    better_source: str | None = None
    worse_source: str | None = None
    qualifier: str = ""  # Follows the claim's text in reports.


class Section(FrozenModel):
    title: str
    published: str  # The paper's setup or results. The caption shows this text after "Published:".


class PublishedTable(Section):
    claims_title: str
    arch: str
    epochs: int
    attacks: list[str]
    unpublished_attacks: list[str] = []  # Further columns, which show only measured accuracies.
    published_accuracies: dict[str, list[float]]  # For each model, one accuracy for each of `attacks`.
    transfer_claims: list[Claim] = []

    def model_post_init(self, _context: object) -> None:
        if any(len(row) != len(self.attacks) for row in self.published_accuracies.values()):
            raise ValueError(f"each row of published_accuracies must have len(attacks)={len(self.attacks)} values")


class TransferTable(Section):
    published_accuracies: list[tuple[str, str, float]]  # The target model, the source model and the accuracy.


class StepComparison(Section):
    model: str  # It is compared with each training of `defense`, under an attack with that training's `steps`.
    defense: str
    attack_format: str  # The attack's label, as a format string with the field `{steps}`.
    header: tuple[str, str, str, str, str]  # The steps, the epoch time ratio, the two accuracies and the outcome.


class ReplayTable(Section):
    model: str  # The table shows its accuracy on adversarial examples that were read from files.


class Paper(FrozenModel):
    dataset: str
    norm: str
    setup_model: str  # The model whose training the captions describe as the measured setup.
    arch_model: str | None = None  # If one of `tables` has this model's architecture, the others are omitted.
    tables: list[PublishedTable]
    claims: list[Claim]
    claim_attacks: list[str]  # Each of `claims` is tested under each of these attacks.
    transfer: TransferTable | None = None
    step_comparison: StepComparison | None = None
    replay: ReplayTable | None = None


@cache
def load_papers() -> list[Paper]:
    return [
        Paper.model_validate(tomllib.loads(path.read_text(encoding="utf-8")))
        for path in sorted((Path(__file__).parents[1] / "studies" / "papers").glob("*.toml"))
    ]


@dataclass(frozen=True)
class Difference:
    """A measured difference in accuracy, in percentage points, with the p-value of a paired test."""

    points: float
    p_value: float
    has_several_seeds: bool
    """Whether both methods have several seeds. Otherwise the test says nothing about the methods."""

    @property
    def outcome(self) -> str:
        if self.p_value >= SIGNIFICANCE_LEVEL:
            return "no clear difference"
        if not self.has_several_seeds:
            return f"these two checkpoints differ, in the {'same' if self.points > 0 else 'opposite'} direction"
        return "holds" if self.points > 0 else "reversed"


@dataclass(frozen=True)
class ClaimResult:
    claim: Claim
    attack: str
    published_points: float | None
    measured: Difference | None


@dataclass(frozen=True)
class Reproduction:
    """Relates `paper` to the trained models of `benchmark`, which `models` holds by name."""

    paper: Paper
    benchmark: BenchmarkResults
    models: dict[str, ModelResults]

    def select_tables(self) -> list[PublishedTable]:
        """Return the table of the measured architecture, or else the first; or none, if a model is missing."""
        paper, benchmark = self.paper, self.benchmark
        has_all_models = all(name in self.models for table in paper.tables for name in table.published_accuracies)
        if not has_all_models or (benchmark.data.name, benchmark.threat.norm) != (paper.dataset, paper.norm):
            return []
        arch = self.models[paper.arch_model].trainings[0].recipe["arch"] if paper.arch_model else None
        return [table for table in paper.tables if table.arch == arch] or paper.tables[:1]

    def has_published_scale(self, table: PublishedTable) -> bool:
        recipe = self.models[self.paper.setup_model].trainings[0].recipe
        return (recipe["arch"], recipe["epochs"]) == (table.arch, table.epochs)

    def evaluate_claims(self, table: PublishedTable) -> Iterator[ClaimResult]:
        """Yield a result for each claim and attack, except where the published `table` itself contradicts the claim."""
        published = {
            (name, attack): accuracy
            for name, row in table.published_accuracies.items()
            for attack, accuracy in zip(table.attacks, row, strict=True)
        }
        for claim in (claim for claim in self.paper.claims if {claim.better, claim.worse} <= self.models.keys()):
            for attack in self.paper.claim_attacks:
                better, worse = published.get((claim.better, attack)), published.get((claim.worse, attack))
                points = None if better is None or worse is None else better - worse
                if points is None or points > 0:
                    yield ClaimResult(claim, attack, points, self._measure_claim(claim, attack))
        if self.paper.transfer:
            transfer: dict[tuple[str, str | None], float] = {
                row[:2]: row[2] for row in self.paper.transfer.published_accuracies
            }
            for label in self.benchmark.list_labels("transfer"):
                for claim in table.transfer_claims:
                    points = transfer[claim.better, claim.better_source] - transfer[claim.worse, claim.worse_source]
                    yield ClaimResult(claim, label, points, self._measure_claim(claim, label))

    def compare_by_steps(
        self, comparison: StepComparison
    ) -> Iterator[tuple[int, str, ModelResults, float, Difference | None]]:
        """Yield each baseline's step count, attack label and results, its epoch time ratio and the difference."""
        model = self.models[comparison.model]
        baselines = {
            baseline.trainings[0].defense.settings["steps"]: baseline
            for baseline in self.models.values()
            if baseline.trainings[0].defense.name == comparison.defense and baseline.scale == model.scale
        }
        for steps, baseline in sorted(baselines.items()):
            attack = comparison.attack_format.format(steps=steps)
            time_ratio = baseline.trainings[0].seconds_per_epoch / model.trainings[0].seconds_per_epoch
            yield (
                steps,
                attack,
                baseline,
                time_ratio,
                self._measure_claim(Claim(better=model.name, worse=baseline.name), attack),
            )

    def _measure_claim(self, claim: Claim, attack: str) -> Difference | None:
        better, worse = (
            np.array([each.outcome.withstood for _, each in self.models[name].find_evaluations(attack, source_name)])
            for name, source_name in ((claim.better, claim.better_source), (claim.worse, claim.worse_source))
        )
        # The paired test requires that both models were evaluated on equally many images.
        if not better.size or not worse.size or better.shape[1] != worse.shape[1]:
            return None
        return Difference(
            100 * (better.mean() - worse.mean()),
            compute_paired_p_value(better, worse),
            min(len(better), len(worse)) > 1,
        )
