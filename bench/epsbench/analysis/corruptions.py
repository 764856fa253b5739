"""The mean accuracy over corruption types and severities, as RobustBench scores it, and ImageNet's mCE."""

from dataclasses import dataclass
from statistics import fmean

from epsbench.analysis.diagnostics import Flag
from epsbench.analysis.grouping import ModelResults, SeedResults
from epsbench.analysis.statistics import Estimate
from epsbench.core.corruptions import ALEXNET_ERRORS, SCORED_TYPES, SEVERITIES
from epsbench.core.records import Evaluation

_IMAGENET_CLASS_COUNT = 1000
_SCORED_CELL_COUNT = len(SCORED_TYPES) * len(SEVERITIES)


@dataclass(frozen=True)
class CorruptionScore:
    evaluations: dict[tuple[str, int], Evaluation]
    """Each cell by its type and severity, including the types that are not scored."""
    flags: list[Flag]
    image_count: int
    accuracy: float
    mce: float | None
    """The mean over types of the error relative to AlexNet's. It needs every cell, and ImageNet's classes."""


def get_corruption_cell(evaluation: Evaluation) -> tuple[str, int]:
    return evaluation.attack.settings["types"][0], evaluation.attack.settings["severities"][0]


def score_corruptions(seed: SeedResults) -> CorruptionScore | None:
    """Return the score of the cells of `seed` that have the most images, or None if it has no cell."""
    evaluations = [each for each in seed.evaluations if each.role_traits.is_corruption]
    if not evaluations:
        return None
    image_count = max(each.n for each in evaluations)
    cells = {get_corruption_cell(each): each for each in evaluations if each.n == image_count}
    scored = {cell: each for cell, each in cells.items() if cell[0] in SCORED_TYPES}
    flags = list(dict.fromkeys(flag for each in cells.values() for flag in seed.get_flags(each)))
    mce = None
    if len(scored) < _SCORED_CELL_COUNT:
        text = f"this mean has {len(scored)} of the {_SCORED_CELL_COUNT} scored cells, so it is not RobustBench's score"
        flags.append(Flag(text, is_unreliable=False))
    elif evaluations[0].data.classes == _IMAGENET_CLASS_COUNT:
        mce = fmean((1 - each.accuracy()) / ALEXNET_ERRORS[name] for (name, _), each in scored.items())
    return CorruptionScore(
        cells, flags, image_count, fmean(each.accuracy() for each in (scored or cells).values()), mce
    )


def list_corruption_scores(model: ModelResults) -> list[CorruptionScore]:
    """Return the score of each seed of `model` that has one."""
    return list(filter(None, map(score_corruptions, model.seeds)))


def estimate_corruption_accuracy(scores: list[CorruptionScore]) -> tuple[Estimate | None, list[Flag]]:
    """Return the accuracy over the seeds' `scores`, or None if there is no score, and their distinct flags."""
    estimate = Estimate([score.accuracy for score in scores], scores[0].image_count) if scores else None
    return estimate, list(dict.fromkeys(flag for score in scores for flag in score.flags))
