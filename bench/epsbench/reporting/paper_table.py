"""Builds the table of `bench table`: chosen attacks as columns, on the images that all of them attacked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from epsbench.analysis.corruptions import estimate_corruption_accuracy, list_corruption_scores
from epsbench.analysis.diagnostics import Flag
from epsbench.analysis.grouping import BenchmarkResults, ModelResults
from epsbench.analysis.statistics import Estimate
from epsbench.core.corruptions import MEAN_LABEL
from epsbench.core.errors import InputError, make_unknown_name_error
from epsbench.reporting.table_format import LATEX_COMMENT, Table, escape_markdown, format_estimate, render_csv

WORST_COLUMN = "worst"
_COLUMN_ROLES = ("clean", "white-box", "black-box", "replay", "targeted", "certificate")
_CSV_HEADER = ("dataset", "norm", "eps", "n", "model", "scale", "seeds")


@dataclass(frozen=True)
class PaperTable:
    benchmark: BenchmarkResults
    columns: list[str]
    image_indices: frozenset[int]

    def estimate_cell(self, model: ModelResults, column: str) -> tuple[Estimate | None, list[Flag]]:
        if column == WORST_COLUMN:
            return model.estimate_on_images(None, self.image_indices), model.collect_worst_case_flags()
        if column != MEAN_LABEL:
            return model.estimate_on_images(column, self.image_indices), model.collect_flags(column)
        return estimate_corruption_accuracy(list_corruption_scores(model))

    def build_table(self) -> Table:
        models, header = (
            self.benchmark.models,
            ["worst case" if each == WORST_COLUMN else each for each in self.columns],
        )
        table = Table(
            f"{self.benchmark.data.name}, {self.benchmark.threat}",
            ["model", *header],
            caption=self._describe_protocol(),
        )
        table.rows = [[model.name] for model in models]
        for column_index, column in enumerate(self.columns, 1):
            cells = [self.estimate_cell(model, column) for model in models]
            # Values that are equal as printed are all the best.
            reliable = {
                row: round(100 * estimate.mean, 1)
                for row, (estimate, flags) in enumerate(cells)
                if estimate and not any(flag.is_unreliable for flag in flags)
            }
            if len(models) > 1:
                table.bold_cells |= {(row, column_index) for row in reliable if reliable[row] == max(reliable.values())}
            for row, (estimate, flags) in zip(table.rows, cells, strict=True):
                text = format_estimate(estimate, has_interval=False)
                row.append(table.add_footnotes(text, flags) if estimate else text)
        return table

    def list_csv_rows(self) -> list[list[object]]:
        benchmark, rows = self.benchmark, []
        for model in benchmark.models:
            row: list[object] = [benchmark.data.name, benchmark.threat.norm, benchmark.threat.radius]
            row += [len(self.image_indices), model.name, model.scale, len(model.seeds)]
            warnings = []
            for column in self.columns:
                estimate, flags = self.estimate_cell(model, column)
                values = (estimate.mean, estimate.standard_deviation) if estimate else (None, None)
                row += [None if value is None else round(100 * value, 4) for value in values]
                warnings += [f"{column}: {flag.text}" for flag in flags if flag.is_unreliable]
            rows.append([*row, "; ".join(warnings)])
        return rows

    def _describe_protocol(self) -> str:
        models, evaluations = self.benchmark.models, self.benchmark.evaluations
        is_listed = [each.role_traits.is_upper_bound and each.role_traits.perturbs_images for each in evaluations]
        attacks = sorted(
            {
                f"{each.label} (version {each.attack.version})"
                for each, is_attack in zip(evaluations, is_listed, strict=True)
                if is_attack and (each.label in self.columns or WORST_COLUMN in self.columns)
            }
        )
        seed_counts = sorted({len(model.seeds) for model in models})
        seeds = (
            "one seed"
            if seed_counts == [1]
            else f"the mean ± the standard deviation over {' or '.join(map(str, seed_counts))} seeds"
        )
        parts = [f"Accuracy in percent on the same {len(self.image_indices):,} test images: {seeds}."]
        if attacks:
            parts.append(f"Attacks: {', '.join(attacks)}.")
        if MEAN_LABEL in self.columns:
            parts.append("The corruptions are a mean over types and severities, on all of their own images.")
        if scales := sorted({model.scale for model in models if model.trainings}):
            parts.append(f"Training: {'; '.join(scales)}.")
        return " ".join([*parts, "The best reliable value of each column is bold."] if len(models) > 1 else parts)


def select_paper_tables(benchmarks: list[BenchmarkResults], columns: Sequence[str]) -> list[PaperTable]:
    """Return a table for each of `benchmarks` that has one of the attacks in `columns`, which default to all."""
    available = [_list_columns(benchmark) for benchmark in benchmarks]
    for column in columns:
        if not any(column in names for names in available):
            raise make_unknown_name_error("column", column, {name for names in available for name in names})
    tables = []
    for benchmark, names in zip(benchmarks, available, strict=True):
        selected = list(dict.fromkeys(columns or names))
        if not any(name in names and (name != "clean" or len(selected) == 1) for name in selected):
            continue
        labels = [None if name == WORST_COLUMN else name for name in selected if name != MEAN_LABEL]
        if not (indices := benchmark.find_common_images(labels or ["clean"])):
            raise InputError(f"the columns {', '.join(selected)} have no test image in common")
        tables.append(PaperTable(benchmark, selected, indices))
    return tables


def render_paper_tables(tables: list[PaperTable], format_name: str) -> str:
    if format_name == "markdown":
        built = (table.build_table() for table in tables)
        return "\n".join(f"**{escape_markdown(table.title)}.** {table.render_markdown()}\n" for table in built)
    if format_name == "latex":
        return LATEX_COMMENT + "".join(f"{table.build_table().render_latex()}\n" for table in tables)
    columns = list(dict.fromkeys(column for table in tables for column in table.columns))
    header = [*_CSV_HEADER, *(name for column in columns for name in (column, f"{column} std")), "unreliable"]
    return render_csv(
        [[*header], *(row for table in tables for row in replace(table, columns=columns).list_csv_rows())]
    )


def _list_columns(benchmark: BenchmarkResults) -> list[str]:
    names = benchmark.list_labels(*_COLUMN_ROLES)
    if any(model.worst_case for model in benchmark.models):
        names.append(WORST_COLUMN)
    return [*names, MEAN_LABEL] if benchmark.list_labels("corruption") else names
