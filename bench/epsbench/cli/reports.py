"""The commands `bench report`, `bench table`, `bench publish` and `bench workspace`. None of them imports torch."""

import re
import sys
from pathlib import Path

import click

from epsbench.cli.options import DIRECTORY_TYPE, out_option

_reports_option = click.option(
    "--reports", type=DIRECTORY_TYPE, default="reports", show_default=True, help="Generated reports."
)


@click.command()
@out_option
@click.option("--results", type=DIRECTORY_TYPE, help="Rebuild --reports from these published records instead.")
@_reports_option
@click.option(
    "--verify", is_flag=True, help="Write nothing, and exit with status 1 if --reports does not match --results."
)
def report(out: Path, results: Path | None, reports: Path, verify: bool) -> None:
    """Rebuild reports from records: a workspace's report.md, or the published reports."""
    from epsbench.analysis.results import RunResults
    from epsbench.execution.workspace import Workspace
    from epsbench.reporting.publishing import build_report_set
    from epsbench.reporting.report import write_report

    if verify:
        stale_paths = build_report_set(results or Path("results"), pending={}).find_stale_files(reports)
        click.echo("\n".join(f"Stale: {path}" for path in stale_paths) or f"{reports} is up to date.")
        sys.exit(bool(stale_paths))
    if results:
        build_report_set(results, pending={}).save(reports)
        click.echo(f"Reports: {reports}")
    else:
        workspace = Workspace(out)
        path = write_report(RunResults(workspace.require_records()), workspace.directory, "Robustness report")
        click.echo(f"Report: {path}")


@click.command()
@out_option
@click.option("--results", type=DIRECTORY_TYPE, default="results", show_default=True, help="Published records.")
@_reports_option
@click.option("--collection", metavar="NAME", help="Publish as a separate report, outside the leaderboard.")
def publish(out: Path, results: Path, reports: Path, collection: str | None) -> None:
    """Validate a workspace's records, add them to results/ and rebuild reports/."""
    from epsbench.execution.workspace import Workspace
    from epsbench.reporting import publishing

    changed_count = publishing.publish_records(Workspace(out).require_records(), results, reports, collection)
    click.echo(f"{changed_count} records are new or changed in {results}. Reports: {reports}")


@click.command()
@out_option
@click.option("--columns", default="", metavar="A,B", help="Attack labels, `worst` or `corruptions`.  [default: all]")
@click.option(
    "--format", "format_name", type=click.Choice(["markdown", "latex", "csv"]), default="markdown", show_default=True
)
def table(out: Path, columns: str, format_name: str) -> None:
    """Print a paper's table of a workspace: the mean ± the standard deviation over seeds, with the best in bold."""
    from epsbench.analysis.results import RunResults
    from epsbench.execution.workspace import Workspace
    from epsbench.reporting.paper_table import render_paper_tables, select_paper_tables

    # A comma inside brackets belongs to a label, as in pgd-20[restarts=5,step_size=0.1].
    names = [name.strip() for name in re.split(r",(?![^\[]*\])", columns) if name.strip()]
    benchmarks = RunResults(Workspace(out).require_records()).benchmarks
    click.echo(render_paper_tables(select_paper_tables(benchmarks, names), format_name), nl=False)


@click.command()
@out_option
@click.option(
    "--drop-checkpoints", is_flag=True, help="Delete the checkpoints of unfinished trainings. Results are kept."
)
def workspace(out: Path, drop_checkpoints: bool) -> None:
    """List the models and the disk usage of a workspace."""
    from epsbench.execution.inventory import build_inventory_tables
    from epsbench.execution.workspace import Workspace
    from epsbench.reporting.terminal import make_plain_console, print_table

    selected_workspace = Workspace(out)
    selected_workspace.require_workspace()
    if drop_checkpoints:
        click.echo(f"Freed {selected_workspace.drop_checkpoints() / 1e6:,.1f} MB.")
    for table in build_inventory_tables(selected_workspace):
        print_table(table, make_plain_console())
