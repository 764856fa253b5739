"""`bench export`. It imports no torch."""

import json
from pathlib import Path

import click

from epsbench.cli.options import out_option


@click.command()
@out_option
@click.option("--model", metavar="NAME", help="The model, if the workspace has several.")
@click.option("--seed", type=int, help="The seed, if the model has several.")
@click.option(
    "--threat",
    type=click.Choice(["linf", "l2", "corruptions"], case_sensitive=False),
    default="linf",
    show_default=True,
    help="The leaderboard.",
)
@click.option("--name", default="", help="The paper's title.")
@click.option("--authors", default="")
@click.option("--link", default="")
@click.option("--venue", default="Unpublished", show_default=True)
@click.option("--architecture", help="[default: that of a model that epsbench trained]")
@click.option(
    "--additional-data/--no-additional-data", default=None, help="Whether other real images were used in training."
)
def export(
    out: Path,
    model: str | None,
    seed: int | None,
    threat: str,
    architecture: str | None,
    additional_data: bool | None,
    **paper: str,
) -> None:
    """Print a result as RobustBench's model_info JSON. Exits with status 2 unless it follows that protocol."""
    from epsbench.analysis.results import RunResults
    from epsbench.analysis.robustbench_export import select_model_info
    from epsbench.core.errors import InputError
    from epsbench.execution.workspace import Workspace

    results, fields = select_model_info(RunResults(Workspace(out).require_records()), model, seed, threat)
    recipe = results.training.recipe if results.training else {}
    if additional_data is None and (not recipe or recipe.get("extra_data") or recipe.get("initial_weights")):
        raise InputError("the records do not show the training images; pass --additional-data or --no-additional-data")
    fields |= {"architecture": architecture or recipe.get("arch", ""), "additional_data": bool(additional_data)}
    click.echo(json.dumps(paper | fields, indent=2))
