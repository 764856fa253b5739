"""Describes figures as dataclasses, and renders them with matplotlib.

A figure's file name contains a digest of its fields, so an existing file is always up to date. The digest covers the
field names: renaming or adding a field renames every published figure.
"""

import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from epsbench.core.files import compute_digest, slugify
from epsbench.reporting.figure_drawing import draw_panels, draw_small_multiples
from epsbench.reporting.figure_panels import Heatmap, ImagePanel, Plot, Scatter
from epsbench.reporting.scatter_drawing import draw_scatter

FIGURE_SUFFIXES = (".png", ".pdf")
_METADATA: dict[str, dict[str, None]] = {
    ".png": {"Software": None},
    ".pdf": dict.fromkeys(("Creator", "Producer", "CreationDate")),
}
_RC_PARAMS = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1,  # An automatic position measures every axis on each draw.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers reject the default Type 3 fonts.
}


@dataclass(frozen=True)
class Figure:
    title: str
    panels: Sequence[Plot | Heatmap | ImagePanel | Scatter]
    columns: int = 3
    panel_size: tuple[float, float] = (3.4, 2.7)
    caption: str = ""

    @cached_property
    def relative_path(self) -> str:
        """The path of the PNG file. The PDF file is beside it."""
        return f"figures/{slugify(self.title)}-{compute_digest(_round_floats(asdict(self)))[:10]}.png"

    def render_files(self) -> dict[str, bytes]:
        """Return the file's content for each of `FIGURE_SUFFIXES`."""
        from matplotlib import rc_context

        with rc_context(_RC_PARAMS):  # type: ignore[arg-type]
            canvas, contents = self._draw_canvas(), {}
            for suffix in FIGURE_SUFFIXES:
                canvas.savefig(buffer := io.BytesIO(), format=suffix[1:], metadata=_METADATA[suffix])
                contents[suffix] = buffer.getvalue()
        return contents

    def _draw_canvas(self) -> Any:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure as MatplotlibFigure

        column_count = min(self.columns, len(self.panels))
        row_count = (len(self.panels) + column_count - 1) // column_count
        width, height = self.panel_size[0] * column_count, self.panel_size[1] * row_count
        canvas = MatplotlibFigure((width, height), dpi=110)
        FigureCanvasAgg(canvas)  # Without it, each measurement of a text builds a new renderer.
        panels: Sequence[Any] = self.panels
        if isinstance(panels[0], Scatter):
            draw_scatter(canvas, panels[0])
        elif all(isinstance(panel, Plot) and panel.context for panel in panels):
            draw_small_multiples(canvas, panels, column_count)
        else:
            draw_panels(canvas, panels, column_count)
        return canvas


def _round_floats(value: Any) -> Any:
    """Round the floats in `value`, whose last bits can differ between machines and must not affect the digest."""
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_round_floats(item) for item in value]
    return f"{value:.6g}" if isinstance(value, float) else value
