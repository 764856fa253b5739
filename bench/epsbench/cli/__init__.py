"""The `bench` command. Each subcommand imports what it needs when it runs, so that `--help` starts quickly."""

import logging
from typing import Any

import click

from epsbench.cli.check import check
from epsbench.cli.doctor import doctor
from epsbench.cli.export import export
from epsbench.cli.listing import list_catalog
from epsbench.cli.reports import publish, report, table, workspace
from epsbench.cli.run import run
from epsbench.core.errors import InputError, JobError


class _BenchGroup(click.Group):
    """Converts expected exceptions to a message and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, JobError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Finished work is saved; the same command resumes the run.", err=True)
            ctx.exit(130)


@click.group(cls=_BenchGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="epsbench")
def main() -> None:
    """Train defenses, attack models and report their adversarial robustness.

    Start with:  bench run --defense ssds-p --attack all
    """
    logging.basicConfig(format="Warning: %(message)s", level=logging.WARNING)


for command in (run, list_catalog, report, table, publish, export, check, workspace, doctor):
    main.add_command(command)
