"""`bench run`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import click

from epsbench.cli.options import get_explicit_options, json_option, run_options

_TIME_LIMIT_EXIT_STATUS = 3
_CIFAR_HINT = """These are scikit-learn's 8×8 digits, the default because they need no download. For CIFAR-10, add
  --dataset cifar10                                        (ResNet-18, for a GPU), or
  --dataset cifar10 --arch small-cnn --epochs 6 --n 200    (minutes on a CPU)"""


@click.command()
@run_options
@click.option("--save-examples", is_flag=True, help="Write the adversarial images to the workspace's examples/.")
@click.option("--dry-run", is_flag=True, help="List the jobs and their remaining cost, and run none.")
@json_option
def run(dry_run: bool, as_json: bool, **options: Any) -> None:
    """Train or load models, attack them, print the tables and write the report.

    Finished work is reused, so the same command also resumes an interrupted run.
    """
    from epsbench import api
    from epsbench.reporting.terminal import make_plain_console, print_results

    if dry_run:
        _show_plan(get_explicit_options(options), as_json)
        return
    with redirect_stdout(sys.stderr):
        results = api.run_and_report(get_explicit_options(options), manages_cores=True)
    if as_json:
        click.echo(json.dumps(results.to_json()))
    else:
        print_results(results, make_plain_console())
        click.echo("".join(f"\nExamples: {path}" for path in results.examples) + f"\nReport: {results.report}")
        if not options["dataset"] and not options["study"]:
            click.echo(f"\n{_CIFAR_HINT}")
    if results.paused:
        click.echo("The time limit was reached. The same command resumes the run.", err=True)
    if results.paused and not results.failures:
        sys.exit(_TIME_LIMIT_EXIT_STATUS)
    sys.exit(1 if results.failures or results.gaps else 0)


def _show_plan(options: dict[str, Any], as_json: bool) -> None:
    from epsbench import api

    with redirect_stdout(sys.stderr):
        jobs = api.plan(**options)
    remaining_count, pass_count = sum(not job.done for job in jobs), sum(job.passes for job in jobs)
    if as_json:
        output = {"jobs": [asdict(job) for job in jobs], "remaining": remaining_count, "passes": pass_count}
        click.echo(json.dumps(output))
        return
    title_width, arch_width = max(len(job.job) for job in jobs), max(len(job.arch or "") for job in jobs)
    for job in jobs:
        remaining = "done" if job.done else f"{job.passes:,} passes"
        click.echo(f"{job.job:{title_width}}  {job.arch or '':{arch_width}}  {remaining:>22}")
    click.echo(
        f"\n{len(jobs) - remaining_count} done, {remaining_count} to do, "
        f"at about {pass_count:,} forward passes if no attack stops early."
    )
