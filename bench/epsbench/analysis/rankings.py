"""Ranks the models that have the same test images, threat, scale and attack protocol."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from epsbench.analysis.grouping import AttackProtocol, BenchmarkResults, ModelResults
from epsbench.analysis.statistics import SIGNIFICANCE_LEVEL, compute_paired_p_value


@dataclass(frozen=True)
class Ranking:
    benchmark: BenchmarkResults
    scale: str
    protocol: AttackProtocol
    rows: list[tuple[int | None, ModelResults]]  # The rank is None for a model without a reliable worst case.

    @property
    def has_several_seeds(self) -> bool:
        return any(len(model.seeds) > 1 for _, model in self.rows)


def compute_rankings(benchmarks: list[BenchmarkResults]) -> list[Ranking]:
    rankings = []
    for benchmark in sorted(
        benchmarks, key=lambda each: (each.data.name, str(each.threat), -each.data.n, each.data.sha256)
    ):
        groups: dict[tuple[str, AttackProtocol], list[ModelResults]] = defaultdict(list)
        for model in benchmark.models:
            groups[model.scale, model.protocol or ()].append(model)
        for scale, protocol in sorted(groups, key=lambda key: (key[0], -len(groups[key]), key[1])):
            rankings.append(Ranking(benchmark, scale, protocol, _rank_models(groups[scale, protocol])))
    return rankings


def _rank_models(models: list[ModelResults]) -> list[tuple[int | None, ModelResults]]:
    models = sorted(models, key=lambda model: (-model.worst_case.mean if model.worst_case else 1, model.name))
    rows: list[tuple[int | None, ModelResults]] = []
    reference_mask, rank = None, 0
    for index, model in enumerate(filter(_is_rankable, models), 1):
        robust_mask = np.array([seed.worst_case.is_robust for seed in model.seeds if seed.worst_case])
        # A model ties with the first model of the current rank unless their difference is significant.
        if reference_mask is None or compute_paired_p_value(reference_mask, robust_mask) < SIGNIFICANCE_LEVEL:
            reference_mask, rank = robust_mask, index
        rows.append((rank, model))
    return rows + [(None, model) for model in models if not _is_rankable(model)]


def _is_rankable(model: ModelResults) -> bool:
    return model.worst_case is not None and model.is_reliable
