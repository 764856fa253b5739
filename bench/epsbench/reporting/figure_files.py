"""Renders figures and writes their files, in this process or in several."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from epsbench.core.files import write_bytes
from epsbench.reporting.figure_format import Figure

_MAX_WORKER_COUNT = 8
_MIN_FIGURES_PER_WORKER = 2  # A worker's imports take about as long as one figure.


def save_figures(figures: dict[Path, Figure]) -> None:
    """Write each figure in each format, at its path with that format's suffix."""
    for path, figure in figures.items():
        for suffix, content in figure.render_files().items():
            write_bytes(path.with_suffix(suffix), content)


def save_figures_in_parallel(figures: dict[Path, Figure]) -> None:
    """Write `figures` from worker processes. They import the main module, so only a command may call this."""
    worker_count = min(_MAX_WORKER_COUNT, os.cpu_count() or 1, len(figures) // _MIN_FIGURES_PER_WORKER)
    if worker_count < 2:
        save_figures(figures)
        return
    paths = sorted(figures, key=lambda path: -len(figures[path].panels))  # The slowest start first.
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as executor:
        list(executor.map(save_figures, [{path: figures[path]} for path in paths]))
