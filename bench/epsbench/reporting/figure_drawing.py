"""Draws the panels of a figure on matplotlib axes."""

import base64
import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from epsbench.reporting.figure_panels import Heatmap, ImagePanel, Plot, Series

# Okabe and Ito's palette, which people with any color vision can tell apart, without its yellow.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^D"
_TITLE_CHARACTERS_PER_INCH = 11.5


def draw_panels(canvas: Any, panels: Sequence[Plot | Heatmap | ImagePanel], column_count: int) -> None:
    """Fill `canvas` with a grid of independent panels, and one legend for all of them."""
    canvas.set_layout_engine("constrained")
    grid = canvas.add_gridspec(math.ceil(len(panels) / column_count), column_count)
    width, height = canvas.get_size_inches()
    handles: dict[str, Any] = {}
    for panel, cell in zip(panels, grid, strict=False):
        axes = canvas.add_subplot(cell, title=_wrap_title(panel.title, width / column_count))
        if isinstance(panel, Plot):
            handles |= _draw_plot(axes, panel)
            axes.grid()
        elif isinstance(panel, Heatmap):
            _draw_heatmap(axes, panel)
        else:
            _draw_image(axes, panel)
    if handles:
        canvas.set_size_inches(width + 0.7 + 0.07 * max(map(len, handles)), height)
        # A leading space keeps matplotlib from hiding a name that starts with an underscore.
        canvas.legend([*handles.values()], [f" {name}" for name in handles], loc="outside right upper")
    # The layout is computed once, for both file formats.
    canvas.get_layout_engine().execute(canvas)
    canvas.set_layout_engine(None)


def draw_small_multiples(canvas: Any, plots: Sequence[Plot], column_count: int) -> None:
    """Fill `canvas` with a grid of plots that have the same limits, and ticks only at the left and bottom edges.

    Ticks and matplotlib's automatic layout are slow, so the margins are fixed and the grid lines are one artist.
    """
    row_count = math.ceil(len(plots) / column_count)
    width, height = canvas.get_size_inches()
    titles = [_wrap_title(plot.title, width / column_count) for plot in plots]
    extra_height = 0.16 * max(title.count("\n") for title in titles)
    canvas.set_size_inches(width, height := height + row_count * extra_height)
    title_height, bottom_height = 0.3 + extra_height, 0.5
    grid = canvas.add_gridspec(
        row_count,
        column_count,
        left=0.65 / width,
        right=1 - 0.12 / width,
        bottom=bottom_height / height,
        top=1 - title_height / height,
        wspace=0.1,
        hspace=title_height / ((height - bottom_height) / row_count - title_height),
    )
    all_axes = [canvas.add_subplot(cell, title=title) for title, cell in zip(titles, grid, strict=False)]
    for axes, plot in zip(all_axes, plots, strict=True):
        draw_lines(axes, [(each.x, each.y) for each in plot.context], "0.8")
        _draw_plot(axes, plot)
    x_bounds = [bound for axes in all_axes for bound in axes.get_xlim()]
    y_bounds = [bound for axes in all_axes for bound in axes.get_ylim()]
    x_limits, y_limits = (min(x_bounds), max(x_bounds)), (min(y_bounds), max(y_bounds))
    all_axes[0].set(xlim=x_limits, ylim=y_limits)
    grid_lines = [((x, x), y_limits) for x in all_axes[0].xaxis.get_majorticklocs()]
    grid_lines += [(x_limits, (y, y)) for y in all_axes[0].yaxis.get_majorticklocs()]
    for index, axes in enumerate(all_axes):
        axes.set(xlim=x_limits, ylim=y_limits)
        draw_lines(axes, grid_lines, "0.93", zorder=0)
        axes.xaxis.set_visible(index + column_count >= len(all_axes))
        axes.yaxis.set_visible(index % column_count == 0)


def _wrap_title(title: str, inches: float) -> str:
    """Break `title` into lines of at most `inches`, where possible after a space or the punctuation of a label."""
    width = int(_TITLE_CHARACTERS_PER_INCH * inches)
    return "\n".join(re.findall(rf"(?m).{{1,{width}}}(?:$|(?<=[ ,\[-]))|.{{{width}}}", title))


def _draw_plot(axes: Any, plot: Plot) -> dict[str, Any]:
    """Draw `plot.series`, and return the line of each one that has a name."""
    from matplotlib.ticker import MaxNLocator

    handles = {series.name: _draw_series(axes, series) for series in plot.series}
    if plot.marker_at is not None:
        axes.axvline(plot.marker_at, color="0.4", linewidth=0.8, linestyle=":")
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    if plot.log_x:
        # In a small multiple, the labels of 1, 2 and 5 overlap beyond about one and a half decades.
        is_crowded = any(max(each.x) > 30 * min(each.x) for each in plot.context)
        use_log_x_axis(axes, (1,) if is_crowded else (1, 2, 5))
    elif plot.x_label == "epoch":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    elif plot.context:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 4, 5, 10]))
    axes.ticklabel_format(axis="y", useOffset=False)
    return {name: line for name, line in handles.items() if name}


def use_log_x_axis(axes: Any, multiples: Sequence[float]) -> None:
    """Make the x axis logarithmic, with ticks at `multiples` of each power of ten."""
    from matplotlib.ticker import LogLocator, NullLocator

    axes.set_xscale("log")
    locator = LogLocator(subs=multiples, numticks=20)
    axes.xaxis.set(major_locator=locator, major_formatter="{x:g}", minor_locator=NullLocator())


def draw_lines(axes: Any, lines: Sequence[tuple[Sequence[float], Sequence[float]]], color: str, **style: int) -> None:
    """Draw each pair of x and y values in `lines`, all as one artist."""
    x, y = ([value for values in axis for value in (*values, math.nan)] for axis in zip(*lines, strict=True))
    axes.plot(x, y, color=color, linewidth=0.7, **style)


def get_color(series: Series) -> str:
    return "0.25" if series.style_index is None else _COLORS[series.style_index % len(_COLORS)]


def get_marker(series: Series) -> str:
    return _MARKERS[_get_variant_index(series)]


def _get_variant_index(series: Series) -> int:
    """Return the index of the marker and the line style, which distinguish the series of one color."""
    return (series.style_index or 0) // len(_COLORS) % len(_MARKERS)


def _draw_series(axes: Any, series: Series) -> Any:
    color, marker = get_color(series), get_marker(series) if len(series.x) == 1 else ""
    line_style = _LINE_STYLES[_get_variant_index(series)]
    (line,) = axes.plot(series.x, series.y, color=color, linewidth=1.4, linestyle=line_style, marker=marker)
    if len(series.low) == 1:
        axes.vlines(series.x, series.low, series.high, color=color, linewidth=0.8)
    elif series.low:
        axes.fill_between(series.x, series.low, series.high, color=color, alpha=0.2, linewidth=0)
    return line


def _draw_heatmap(axes: Any, panel: Heatmap) -> None:
    values = np.array(panel.rows, dtype=float)
    # A few white-box cells near 0 would otherwise take up most of the color scale.
    low, high = np.nanpercentile(values, [5, 95])
    image = axes.imshow(values, cmap="Blues", vmin=low, vmax=max(high, low + 1), aspect="auto")
    axes.set_xticks(range(len(panel.column_names)), panel.column_names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(panel.row_names)), panel.row_names)
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    style = {"ha": "center", "va": "center", "fontsize": 7, "in_layout": False}
    for (row_index, column_index), value in np.ndenumerate(values):
        if not math.isnan(value):
            color = "white" if image.norm(value) > 0.6 else "black"
            axes.text(column_index, row_index, f"{value:.0f}", color=color, **style)


def _draw_image(axes: Any, panel: ImagePanel) -> None:
    from PIL import Image

    if panel.png:
        axes.imshow(Image.open(io.BytesIO(base64.b64decode(panel.png))).convert("RGB"), interpolation="nearest")
    elif panel.rows:
        limit = max(abs(value) for row in panel.rows for value in row) or 1
        axes.imshow(panel.rows, cmap="coolwarm", vmin=-limit, vmax=limit, interpolation="nearest")
    axes.set_axis_off()
