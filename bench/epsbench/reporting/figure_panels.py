"""The panels of a figure, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()  # `low` and `high` are the ends of a point's error bar, or the edges of a line's band.
    high: Sequence[float] = ()
    style_index: int | None = None  # It selects the color, the line style and the marker. None is gray.


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    series: list[Series]
    log_x: bool = False
    marker_at: float | None = None  # The x coordinate of a vertical line, such as the threat's radius.
    y_label: str = ""
    context: Sequence[Series] = ()  # Faint lines behind `series`. A plot that has them needs no legend.


@dataclass(frozen=True)
class Scatter:
    """Points with error bars, on a logarithmic x axis. It is the only panel of its figure."""

    x_label: str
    y_label: str
    groups: Sequence[Sequence[Series]]  # The points of each part of the y axis, from the top. Unnamed ones are gray.
    front: Series  # The corners of the Pareto front.


@dataclass(frozen=True)
class Heatmap:
    title: str
    x_label: str
    y_label: str
    column_names: Sequence[str]
    row_names: Sequence[str]
    rows: Sequence[Sequence[float | None]]


@dataclass(frozen=True)
class ImagePanel:
    title: str
    png: str = ""  # A Base64-encoded PNG file.
    rows: Sequence[Sequence[float]] = ()  # Signed values, which are drawn as a heat map if `png` is empty.
