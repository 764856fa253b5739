"""The per-image worst case of one set of weights over threats with different norms."""

from collections import defaultdict
from dataclasses import dataclass

from epsbench.analysis.grouping import BenchmarkResults, SeedResults
from epsbench.analysis.statistics import Estimate
from epsbench.core.records import DataInfo
from epsbench.core.threats import Threat


@dataclass(frozen=True)
class SeedUnion:
    """`image_indices` are the images that have a worst case under every threat."""

    members: dict[Threat, SeedResults]
    image_indices: set[int]

    @property
    def seed(self) -> SeedResults:
        return next(iter(self.members.values()))

    def list_robust_indices(self, *threats: Threat) -> list[int]:
        """Return the images that are robust under all of `threats`, which default to those of the union."""
        worst_cases = (self.members[threat].worst_case for threat in threats or self.members)
        return sorted(self.image_indices.intersection(*(each.robust_indices for each in worst_cases if each)))

    @property
    def is_reliable(self) -> bool:
        return all(member.is_reliable for member in self.members.values())


@dataclass(frozen=True)
class ModelUnion:
    name: str
    data: DataInfo
    seeds: list[SeedUnion]

    @property
    def threats(self) -> tuple[Threat, ...]:
        return tuple(self.seeds[0].members)

    def estimate_accuracy(self, *threats: Threat) -> Estimate:
        image_count = len(self.seeds[0].image_indices)
        return Estimate([len(seed.list_robust_indices(*threats)) / image_count for seed in self.seeds], image_count)


def compute_unions(benchmarks: list[BenchmarkResults]) -> list[ModelUnion]:
    """Return the union of each model whose weights have a worst case under two or more norms."""
    members: dict[tuple[object, ...], dict[Threat, SeedResults]] = defaultdict(dict)
    for benchmark in benchmarks:
        for seed in (seed for model in benchmark.models for seed in model.seeds if seed.worst_case):
            members[benchmark.data, seed.model, seed.seed][benchmark.threat] = seed
    unions: dict[tuple[object, ...], ModelUnion] = {}
    for seeds in members.values():
        indices = set.intersection(*(set(seed.worst_case.image_indices) for seed in seeds.values() if seed.worst_case))
        if len({threat.norm for threat in seeds}) > 1 and indices:
            union = SeedUnion(seeds, indices)
            model, data = union.seed.model, union.seed.evaluations[0].data
            key = data, model.name, model.family, frozenset(seeds), len(indices)
            unions.setdefault(key, ModelUnion(model.name, data, [])).seeds.append(union)
    return list(unions.values())
