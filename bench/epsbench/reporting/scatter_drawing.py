"""Draws a scatter plot whose points are named beside them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from epsbench.reporting.figure_drawing import draw_lines, get_color, get_marker, use_log_x_axis
from epsbench.reporting.figure_panels import Scatter, Series

_MIN_GROUP_FRACTION = 0.25  # A group's height is proportional to its point count, but not below this part of all.
_MARKER_RADIUS = 4  # In pixels, as are the distances below.
_ANGLES = np.radians([0, 180, *range(15, 180, 15), *range(195, 360, 15)])
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).round(6)
_LABEL_OFFSETS = np.concatenate([distance * _DIRECTIONS for distance in (12, 20, 30, 42, 56, 72, 90, 110)])
"""The candidate ends of a label's leader line, relative to its point, nearest first."""
_LABEL_ANCHORS = np.sign(_LABEL_OFFSETS) * (abs(_LABEL_OFFSETS) > [0, 0.6] * abs(_LABEL_OFFSETS[:, ::-1]))
"""For each offset, the label's center relative to the end of the line, in half widths and half heights."""


def draw_scatter(canvas: Any, scatter: Scatter) -> None:
    """Fill `canvas` with one axes for each of `scatter.groups`, which together form a broken vertical axis."""
    counts = [len(group) for group in scatter.groups]
    all_axes = canvas.subplots(
        len(counts),
        sharex=True,
        squeeze=False,
        height_ratios=[max(count, _MIN_GROUP_FRACTION * sum(counts)) for count in counts],
        gridspec_kw={"left": 0.1, "right": 0.98, "bottom": 0.11, "top": 0.98, "hspace": 0.08},
    )[:, 0]
    x_values = [point.x[0] for group in scatter.groups for point in group]
    x_margin = max(max(x_values) / min(x_values), 2) ** 0.15
    for axes, group in zip(all_axes, scatter.groups, strict=True):
        use_log_x_axis(axes, (1, 2, 5) if max(x_values) > 5 * min(x_values) else (1, 1.5, 2, 3, 4, 5, 7))
        low, high = min(point.low[0] for point in group), max(point.high[0] for point in group)
        y_margin = 0.12 * max(high - low, 1)
        axes.set(xlim=(min(x_values) / x_margin, max(x_values) * x_margin), ylim=(low - y_margin, high + y_margin))
        axes.grid()
        draw_lines(axes, [(scatter.front.x, scatter.front.y)], "0.55")
        _draw_points(axes, group)
        _label_points(axes, group, scatter.front)
    for axes in all_axes[:-1]:
        axes.spines["bottom"].set_visible(False)
        axes.tick_params(bottom=False)
    all_axes[-1].set_xlabel(scatter.x_label)
    canvas.supylabel(scatter.y_label, x=0.005, y=0.55, fontsize="medium")


def _draw_points(axes: Any, points: Sequence[Series]) -> None:
    unnamed = [point for point in points if not point.name]
    axes.plot([point.x[0] for point in unnamed], [point.y[0] for point in unnamed], ".", color="0.75")
    for point in filter(lambda each: each.name, points):
        axes.plot([*point.x, *point.x], [*point.low, *point.high], color=get_color(point), linewidth=0.8, alpha=0.6)
        axes.plot(point.x, point.y, color=get_color(point), marker=get_marker(point), markersize=5, zorder=3)


def _label_points(axes: Any, points: Sequence[Series], front: Series) -> None:
    """Name each point at the end of a leader line, at the nearest position that covers the least."""
    named = [point for point in points if point.name]
    if not named:
        return
    centers = axes.transData.transform([(point.x[0], point.y[0]) for point in named])
    corners = axes.transData.transform([*zip(front.x, front.y, strict=True)])
    line_ends = [
        *pairwise(corners),
        *(axes.transData.transform([(each.x[0], each.low[0]), (each.x[0], each.high[0])]) for each in named),
    ]
    # A box is a (2, 2) array of its lower left and upper right corners. These lines are horizontal or vertical.
    line_boxes = np.sort(line_ends, axis=1)
    solid_boxes = np.stack([centers - _MARKER_RADIUS, centers + _MARKER_RADIUS], axis=1)
    lower_limits, upper_limits = axes.bbox.get_points()
    # The points with the most neighbors have the fewest free positions, so they choose first.
    neighbor_counts = (np.linalg.norm(centers[:, None] - centers, axis=2) < 40).sum(axis=1)
    for index in np.argsort(-neighbor_counts, kind="stable"):
        point, center = named[index], centers[index]
        label = axes.text(0, 0, point.name, fontsize=7.5, ha="center", va="center")
        half_size = label.get_window_extent().size / 2 + 1
        ends = center + _LABEL_OFFSETS
        label_centers = ends + half_size * _LABEL_ANCHORS
        label_boxes = np.stack([label_centers - half_size, label_centers + half_size], axis=1)
        samples = center + np.linspace(0.15, 0.9, 12)[:, None] * _LABEL_OFFSETS[:, None]
        leader_boxes = np.stack([samples - 1, samples + 1], axis=2)
        is_own = np.linalg.norm(samples - center, axis=2) < 2 * _MARKER_RADIUS
        costs = (
            1000 * ((label_boxes[:, 0] < lower_limits) | (label_boxes[:, 1] > upper_limits)).any(axis=1)
            + 500 * _find_overlaps(label_boxes, solid_boxes)
            + 80 * (_find_overlaps(leader_boxes, solid_boxes) & ~is_own).any(axis=1)
            + 25 * _find_overlaps(label_boxes, line_boxes)
            + np.linalg.norm(_LABEL_OFFSETS, axis=1).round()
        )
        best = costs.argmin()
        solid_boxes = np.concatenate([solid_boxes, label_boxes[best, None], leader_boxes[best]])
        label_center, end = axes.transData.inverted().transform([label_centers[best], ends[best]])
        label.set_position(label_center)
        axes.plot([point.x[0], end[0]], [point.y[0], end[1]], color=get_color(point), linewidth=0.6)


def _find_overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each of `boxes`, of shape (..., 2, 2), overlaps any of `others`, of shape (count, 2, 2)."""
    boxes = boxes[..., None, :, :]
    return np.asarray(((boxes[..., 0, :] < others[:, 1]) & (boxes[..., 1, :] > others[:, 0])).all(-1).any(-1))
