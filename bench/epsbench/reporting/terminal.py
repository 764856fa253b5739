"""Prints tables to the terminal."""

import io
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.table import Table as RichTable

from epsbench.analysis.grouping import BenchmarkResults
from epsbench.analysis.results import RunResults
from epsbench.reporting import tables, threat_tables
from epsbench.reporting.table_format import Table, format_benchmark_title

_MAX_CONSOLE_WIDTH = 10_000
_MAX_MODEL_COLUMNS = 3  # With more models, the accuracy table has one row per model and omits the intervals.
_MAX_TRANSFER_MODELS = 8


def make_plain_console(file: io.StringIO | None = None) -> Console:
    """Return a console that prints text literally, so that names are never interpreted as markup."""
    return Console(file=file, markup=False, emoji=False, highlight=False)


def print_table(table: Table, console: Console) -> None:
    """Print `table` at its full width, because a wrapped line is readable and a truncated number is not."""
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column, name in enumerate(table.header):
        grid.add_column(name, justify="left" if column in table.text_columns else "right")
    for row in table.rows:
        grid.add_row(*row)
    grid.width = Measurement.get(console, console.options.update(max_width=_MAX_CONSOLE_WIDTH), grid).maximum
    console.print(f"\n{table.title}", style="bold", soft_wrap=True)
    console.print(grid, crop=False)
    for line in filter(None, [table.caption, *table.footnotes]):
        console.print(line, style="dim" if line == table.caption else "yellow", soft_wrap=True)


def list_summary_tables(results: RunResults) -> list[Table]:
    all_tables = [table for benchmark in results.benchmarks for table in _build_summary_tables(benchmark, results)]
    return [table for table in (*all_tables, *threat_tables.build_union_tables(results.model_unions)) if table.rows]


def print_results(results: RunResults, console: Console) -> None:
    for table in list_summary_tables(results):
        print_table(table, console)
    for job, reason in results.failures.items():
        console.print(f"\nFailed: {job}: {reason}", style="red", soft_wrap=True)
    if results.gaps:
        console.print(f"\n{len(results.gaps)} evaluations are missing, such as {results.gaps[0]}.", soft_wrap=True)


def _build_summary_tables(benchmark: BenchmarkResults, results: RunResults) -> Iterator[Table]:
    is_transposed = len(benchmark.models) <= _MAX_MODEL_COLUMNS
    for index, table in enumerate(tables.build_accuracy_tables(benchmark, has_intervals=is_transposed)):
        table.title = table.title if index else format_benchmark_title(benchmark)
        yield table.transpose_rows("attack") if is_transposed else table
    if len(benchmark.models) <= _MAX_TRANSFER_MODELS:
        yield from (tables.build_transfer_table(benchmark, label) for label in benchmark.list_labels("transfer"))
    yield from (tables.build_sweep_table(benchmark, label) for label in benchmark.list_labels("sweep"))
    yield tables.build_published_table(benchmark)
    yield tables.build_distance_table(benchmark)
    yield threat_tables.build_targeted_table(benchmark)
    yield from (
        threat_tables.build_certificate_table(benchmark, label) for label in benchmark.list_labels("certificate")
    )
    yield threat_tables.build_corruption_summary(benchmark)
    timing = tables.build_training_table(benchmark, results.training_records)
    # The first five columns hold the model, its scale and the times.
    yield Table(timing.title, timing.header[:5], [row[:5] for row in timing.rows], text_columns=timing.text_columns)
