"""The `bench doctor` command."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

import click

from epsbench.cli.options import json_option


@click.command()
@click.option(
    "--device", default="auto", metavar="DEVICE", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]"
)
@click.option("--backend", default="auto", metavar="NAME", help="Check only this backend, in every dtype.")
@json_option
def doctor(device: str, backend: str, as_json: bool) -> None:
    """Check the runtime on this device, and print its speed. Exits with status 1 if a check fails.

    It compares each backend with the reference model, a captured training step with an eager one, and the default
    attack with a closed form. It downloads nothing.
    """
    from epsbench.config.options import ExecutionOptions
    from epsbench.doctor.runner import run_checks
    from epsbench.runtime.devices import get_machine_info, parse_device
    from epsbench.runtime.selection import check_backend_device

    selected_device, selected_backend = parse_device(device), ExecutionOptions.parse({"backend": backend}).backend
    check_backend_device(selected_backend, selected_device)
    machine, output_stream, results = get_machine_info(selected_device), sys.stderr if as_json else sys.stdout, []
    click.echo(f"{machine.device}, torch {machine.versions['torch']}", output_stream)
    with redirect_stdout(sys.stderr):
        for result in run_checks(selected_device, selected_backend):
            results.append(result)
            click.echo(result.format_line(), output_stream)
    failure_count = sum(result.status == "failed" for result in results)
    click.echo(f"Failed checks: {failure_count}." if failure_count else "No check failed.", output_stream)
    if as_json:
        checks = [asdict(result) for result in results]
        click.echo(json.dumps({"passed": not failure_count, "machine": machine.model_dump(), "checks": checks}))
    sys.exit(1 if failure_count else 0)
