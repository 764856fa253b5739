"""The `bench check` command."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from epsbench.cli.options import check_options, get_explicit_options, json_option

_FILE_TYPE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("baseline", type=_FILE_TYPE, required=False)
@click.option("--update", is_flag=True, help="Store the new accuracies. Run options create or change BASELINE.")
@click.option(
    "--at-least", multiple=True, metavar="ATTACK=48%", help="A minimum accuracy for every model. ATTACK may be `worst`."
)
@click.option("--allow-new-weights", is_flag=True, help="Pass changed weights unless they are significantly worse.")
@click.option(
    "--margin", metavar="POINTS", help="The loss in percentage points that new weights may have.  [default: 0]"
)
@click.option("--summary", type=_FILE_TYPE, default="runs/check.md", show_default=True, help="The Markdown summary.")
@click.option("--junit", type=_FILE_TYPE, default="runs/check.xml", show_default=True, help="The JUnit XML.")
@check_options
@json_option
def check(
    baseline: Path | None,
    update: bool,
    at_least: tuple[str, ...],
    allow_new_weights: bool,
    margin: str | None,
    summary: Path,
    junit: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Rerun BASELINE from scratch and compare the results. Exits with status 1 on a regression.

    \b
    bench check baseline.json --update --model net.py:build --weights net.pt --dataset cifar10
    bench check baseline.json
    bench check baseline.json --weights new.pt --allow-new-weights
    bench check --model net.py:build --weights net.pt --dataset cifar10 --at-least race=48%
    """
    from epsbench.checking import gate, summaries
    from epsbench.core.errors import InputError
    from epsbench.core.files import write_text
    from epsbench.reporting.ownership import require_replaceable
    from epsbench.reporting.terminal import make_plain_console, print_table

    require_replaceable([summary], "--summary")
    require_replaceable([junit], "--junit")
    output_paths = [path.resolve() for path in (summary, junit, baseline) if path]
    if len(set(output_paths)) < len(output_paths):
        raise InputError("BASELINE, --summary and --junit must be different files")
    with redirect_stdout(sys.stderr):
        results = gate.check(
            baseline,
            update=update,
            at_least=at_least,
            allow_new_weights=allow_new_weights,
            margin=margin,
            **get_explicit_options(options),
        )
    has_passed, name = all(result.passed for result in results), baseline.stem if baseline else "floors"
    table = summaries.build_table(results, name)
    write_text(summary, summaries.render_markdown(table))
    write_text(junit, summaries.render_junit(results, name))
    if as_json:
        click.echo(json.dumps({"passed": has_passed, "checks": [asdict(result) for result in results]}))
    else:
        print_table(table, make_plain_console())
        if update:
            click.echo(f"\n{baseline} is {'updated' if has_passed else 'not updated'}.")
    sys.exit(not has_passed)
