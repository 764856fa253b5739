"""Builds the figure of a ranking: worst-case accuracy against training time."""

from dataclasses import replace
from itertools import pairwise

from epsbench.analysis.rankings import Ranking
from epsbench.reporting.figure_format import Figure
from epsbench.reporting.figure_panels import Scatter, Series
from epsbench.reporting.figures import get_style_index

_MAX_NAMED_POINTS = 24
_MIN_POINTS_FOR_BREAK = 7
_MIN_BREAK_FRACTION = 0.4  # The y axis omits its largest empty range if that is at least this part of it.


def build_ranking_figure(ranking: Ranking) -> Figure:
    points = [
        Series(
            model.name,
            [seconds],
            [100 * worst_case.mean],
            [100 * worst_case.interval[0]],
            [100 * worst_case.interval[1]],
            get_style_index(ranking.benchmark, model),
        )
        for rank, model in ranking.rows
        if rank and (worst_case := model.worst_case) and (seconds := model.compute_training_cost()[0])
    ]
    if len(points) < 2:
        return Figure("", [])
    front = _find_pareto_front(points)
    named = sorted(points, key=lambda point: point not in front)[:_MAX_NAMED_POINTS]
    groups = _split_at_gap([point if point in named else replace(point, name="") for point in points])
    x_values, y_values = zip(*((point.x[0], point.y[0]) for point in front for _ in range(2)), strict=True)
    front_line = Series("", [*x_values[1:], max(point.x[0] for point in points)], y_values)
    caption = "Bars are 95% intervals over images. The gray line is the Pareto front."
    if ranking.has_several_seeds:
        caption += " A point is the mean over seeds."
    if len(groups) > 1:
        caption += " The vertical axis has a break, and each part has its own scale."
    if len(named) < len(points):
        caption += f" Of {len(points):,} models, {len(named)} are named: those on the front, then the most robust."
    if omitted_count := len(ranking.rows) - len(points):
        caption += f" Models without a rank or a training time are omitted: {omitted_count:,}."
    scatter = Scatter("training time (s)", "worst-case accuracy (%)", groups, front_line)
    return Figure("Robustness against training time", [scatter], panel_size=(6.8, 4.6), caption=caption)


def _find_pareto_front(points: list[Series]) -> list[Series]:
    """Return the points that are more accurate than every faster one, fastest first."""
    front: list[Series] = []
    for point in sorted(points, key=lambda each: (each.x[0], -each.y[0])):
        if not front or point.y[0] > front[-1].y[0]:
            front.append(point)
    return front


def _split_at_gap(points: list[Series]) -> list[list[Series]]:
    """Split `points`, which are in descending order of accuracy, so that a few outliers do not compress the rest."""
    gaps = [upper.low[0] - lower.high[0] for upper, lower in pairwise(points)]
    if len(points) < _MIN_POINTS_FOR_BREAK or max(gaps) < _MIN_BREAK_FRACTION * (points[0].high[0] - points[-1].low[0]):
        return [points]
    upper_count = gaps.index(max(gaps)) + 1
    return [points[:upper_count], points[upper_count:]]
