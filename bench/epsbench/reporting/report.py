"""Builds the Markdown report of a set of records."""

from collections import defaultdict
from pathlib import Path

from epsbench.analysis.grouping import BenchmarkResults
from epsbench.analysis.results import RunResults
from epsbench.core.manifests import get_attack_manifest
from epsbench.core.records import Evaluation, Record, Training
from epsbench.reporting import figures, tables, threat_tables
from epsbench.reporting.leaderboard import METHOD_TEXT, build_ranking_table
from epsbench.reporting.ownership import require_replaceable
from epsbench.reporting.page import Page
from epsbench.reporting.papers import build_paper_tables
from epsbench.reporting.table_format import format_benchmark_title, format_machine

REPORT_NAME, _DIAGNOSTICS_NAME, _PAPERS_NAME = PAGE_NAMES = "report.md", "report-diagnostics.md", "report-papers.md"


def write_report(results: RunResults, workspace_directory: Path, title: str) -> Path:
    path, pages = require_report_path(workspace_directory), build_report_pages(results, title)
    for name in PAGE_NAMES:
        if name in pages:
            pages[name].save(workspace_directory / name)
        else:
            (workspace_directory / name).unlink(missing_ok=True)
    return path


def require_report_path(workspace_directory: Path) -> Path:
    """Return the path of the workspace's report. Raise InputError if a file of the user's has a page's name."""
    require_replaceable([workspace_directory / name for name in PAGE_NAMES], "--out")
    return workspace_directory / REPORT_NAME


def build_report_pages(results: RunResults, title: str) -> dict[str, Page]:
    """Return the report and the pages that it links to, by file name."""
    page, linked_pages = Page(), {}
    for name, subject, add_section in (
        (_DIAGNOSTICS_NAME, "diagnostics", _add_diagnostics_section),
        (_PAPERS_NAME, "comparisons with papers", _add_papers_section),
    ):
        linked_page = Page()
        linked_page.add_heading(1, f"{title}: {subject}")
        linked_page.add_links("This page belongs to", {"the report": REPORT_NAME})
        for benchmark in results.benchmarks:
            add_section(linked_page, benchmark)
        if len(linked_page.blocks) > 2:
            linked_pages[name] = subject, linked_page
    page.add_heading(1, title)
    if results.failures or results.gaps:
        page.add_heading(2, "This report is incomplete")
        page.add_list([f"Failed: {job}: {reason}" for job, reason in results.failures.items()])
        page.add_list([f"Missing: {name}" for name in results.gaps])
    _add_summary(page, results)
    if linked_pages:
        page.add_links("Other pages:", {subject: name for name, (subject, _) in linked_pages.items()})
    for benchmark in results.benchmarks:
        _add_benchmark_section(page, benchmark, results.training_records)
    _add_provenance_section(page, results.records)
    return {REPORT_NAME: page} | {name: linked_page for name, (_, linked_page) in linked_pages.items()}


def _add_summary(page: Page, results: RunResults) -> None:
    """Add the rankings with their protocols, and a list of the unreliable results."""
    for table in threat_tables.build_union_tables(results.model_unions):
        page.add_table(table, heading_level=2)
    rankings = [ranking for ranking in results.rankings if any(model.worst_case for _, model in ranking.rows)]
    for ranking in rankings:
        page.add_table(build_ranking_table(ranking), heading_level=2)
    if any(len(ranking.rows) > 1 for ranking in rankings):
        page.add_paragraph(METHOD_TEXT)
    labels: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for benchmark, seed in results.iterate_seeds():
        name = f"{seed.model.name}, {benchmark.threat}" if len(results.benchmarks) > 1 else seed.model.name
        for evaluation in seed.evaluations:
            for warning in seed.get_warnings(evaluation):
                labels[name, warning][
                    evaluation.attack.name if evaluation.role_traits.is_corruption else evaluation.label
                ] = None
    page.add_paragraph("These results are unreliable:" if labels else "No result is marked as unreliable.")
    page.add_list([f"{name} under {', '.join(names)}: {warning}" for (name, warning), names in labels.items()])


def _add_benchmark_section(page: Page, benchmark: BenchmarkResults, trainings: list[Training]) -> None:
    page.add_heading(2, f"Details: {format_benchmark_title(benchmark)}")
    for table in tables.build_accuracy_tables(benchmark):
        page.add_table(table)
    for label, reference_label in get_attack_manifest().compared_attacks:
        pair_count, only_attack_count, only_reference_count = benchmark.compare_attacks(label, reference_label)
        if pair_count:
            page.add_paragraph(
                f"Of the {pair_count:,} (model, image) pairs that both attacks ran on, {only_reference_count:,} were "
                f"misclassified only under {reference_label} and {only_attack_count:,} only under {label}."
            )
    page.add_table(tables.build_published_table(benchmark))
    for label in benchmark.list_labels("transfer"):
        page.add_table(tables.build_transfer_table(benchmark, label))
        page.add_figure(figures.build_transfer_figure(benchmark, label), has_heading=False)
    for label in benchmark.list_labels("sweep"):
        page.add_table(tables.build_sweep_table(benchmark, label))
        page.add_figure(figures.build_sweep_figure(benchmark, label), has_heading=False)
    page.add_table(tables.build_distance_table(benchmark))
    page.add_table(threat_tables.build_targeted_table(benchmark))
    for label in benchmark.list_labels("certificate"):
        page.add_table(threat_tables.build_certificate_table(benchmark, label))
        page.add_figure(threat_tables.build_certificate_figure(benchmark, label), has_heading=False)
    for table in threat_tables.build_corruption_summary(benchmark), *threat_tables.build_corruption_tables(benchmark):
        page.add_table(table)
    page.add_table(tables.build_class_table(benchmark))
    page.add_table(tables.build_training_table(benchmark, trainings))


def _add_diagnostics_section(page: Page, benchmark: BenchmarkResults) -> None:
    page.add_heading(2, format_benchmark_title(benchmark))
    page.add_table(tables.build_attack_cost_table(benchmark))
    for figure in (
        figures.build_sample_figure(benchmark),
        *(figures.build_iteration_figure(benchmark, label) for label in benchmark.list_labels("white-box")),
        *figures.build_training_figures(benchmark),
        *figures.build_state_figures(benchmark),
    ):
        page.add_figure(figure)
    page.add_table(tables.build_model_table(benchmark))


def _add_papers_section(page: Page, benchmark: BenchmarkResults) -> None:
    if paper_tables := list(build_paper_tables(benchmark)):
        page.add_heading(2, format_benchmark_title(benchmark))
    for table in paper_tables:
        page.add_table(table)


def _add_provenance_section(page: Page, records: list[Record]) -> None:
    page.add_heading(2, "Provenance")
    machines = {(format_machine(record.machine), *sorted(record.machine.versions.items())) for record in records}
    page.add_list(
        [
            f"{hardware}; " + ", ".join(f"{package} {version}" for package, version in versions)
            for hardware, *versions in sorted(machines)
        ]
    )
    commands = sorted({record.command for record in records if isinstance(record, Evaluation)})
    if any(commands):
        page.add_paragraph("To reproduce:")
        page.add_code_block([command for command in commands if command])
    if "" in commands:
        page.add_paragraph(
            "Some results are for in-memory objects passed to the Python API, so no command reproduces them."
        )
