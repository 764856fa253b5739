"""The command line, timers and metric reporting that all benchmark scripts share."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from epsbench.core.files import write_text
from epsbench.runtime import devices

# Runs the command in its arguments, then prints the command's seconds and peak resident memory in KiB.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class CommandResult(NamedTuple):
    seconds: float
    peak_gib: float
    stdout: str


class BenchmarkRunner:
    """Parses a script's command line, runs the selected `parts`, and records their metrics."""

    def __init__(
        self,
        description: str | None,
        parts: Mapping[str, Callable[["BenchmarkRunner"], None]],
        has_tiny_mode: bool = False,
    ) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
        parser.add_argument("--data-dir", type=Path, default=os.environ.get("EPSBENCH_DATA_DIR", "~/.cache/epsbench"))
        parser.add_argument(
            "--cache",
            type=Path,
            default="runs/benchmarks",
            help="directory for weights, AutoAttack results and metrics",
        )
        parser.add_argument("--device", default="auto")
        parser.add_argument("--threads", type=int, default=torch.get_num_threads())
        if has_tiny_mode:
            parser.add_argument("--tiny", action="store_true", help="run a smoke test, whose figures have no targets")
        parser.add_argument("--child-part", choices=parts, help=argparse.SUPPRESS)
        options = parser.parse_args()
        if unknown_parts := set(options.parts) - parts.keys():
            parser.error(f"unknown part: {', '.join(unknown_parts)}")
        torch.set_num_threads(options.threads)
        self.parts = {name: parts[name] for name in options.parts or parts}
        self.data_directory: Path = options.data_dir.expanduser().resolve()
        self.cache_directory: Path = options.cache.resolve()
        self.device = devices.parse_device(options.device)
        self.is_tiny: bool = has_tiny_mode and options.tiny
        self.metrics: list[dict[str, Any]] = []
        self._child_part: str | None = options.child_part
        file_name = f"{Path(sys.argv[0]).stem}{'-tiny' if self.is_tiny else ''}-figures.json"
        self._metrics_path = self.cache_directory / file_name

    def run_parts(self) -> None:
        """Run the selected parts in this process. Exit with status 1 if a target was missed."""
        self._start_run()
        for run_part in self.parts.values():
            run_part(self)
        self._finish_run()

    def run_isolated_parts(self, part_timeout: float, total_timeout: float) -> None:
        """Run each part in a child process, so that a crash or a timeout ends only that part. Timeouts are seconds."""
        if self._child_part:
            self._load_metrics()
            self.parts[self._child_part](self)
            return
        self._start_run()
        deadline = time.monotonic() + total_timeout
        for name in self.parts:
            failure = _run_child_part(name, min(part_timeout, deadline - time.monotonic()))
            self._load_metrics()
            if failure:
                self.metrics.append({"name": f"part {name}", "met": False, "error": failure})
                self._save_metrics()
                print(f"part {name}: FAILED: {failure}", flush=True)
        self._finish_run()

    def _start_run(self) -> None:
        print(devices.get_machine_info(self.device), flush=True)
        self._save_metrics()

    def _finish_run(self) -> None:
        print(f"Metrics: {self._metrics_path}")
        sys.exit(0 if all(metric["met"] for metric in self.metrics) else 1)

    def _load_metrics(self) -> None:
        self.metrics = json.loads(self._metrics_path.read_text())["figures"]

    def _save_metrics(self) -> None:
        machine = devices.get_machine_info(self.device).model_dump()
        write_text(self._metrics_path, json.dumps({"machine": machine, "figures": self.metrics}, indent=1))

    def record_metric(
        self, name: str, value: float, *, minimum: float | None = None, maximum: float | None = None, **details: Any
    ) -> None:
        """Save and print `value`, with its target (`minimum` or `maximum`) if it has one."""
        if self.is_tiny:
            name, minimum, maximum = f"(tiny) {name}", None, None
        is_met = (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
        self.metrics.append({"name": name, "value": value, "least": minimum, "most": maximum, "met": is_met, **details})
        self._save_metrics()
        status = "met" if is_met else "MISSED"
        fields = [f"{name}: {value:.4g}"]
        if minimum is not None:
            fields.append(f"[≥ {minimum}: {status}]")
        elif maximum is not None:
            fields.append(f"[≤ {maximum}: {status}]")
        for key, detail in details.items():
            fields.append(f"{key}={round(detail, 3) if isinstance(detail, float) else detail}")
        print("  ".join(fields), flush=True)

    def time_call[T](self, function: Callable[[], T]) -> tuple[T, float]:
        """Return the result of `function` and the seconds that it took, including its queued device work."""
        start_time = devices.get_synchronized_time(self.device)
        result = function()
        return result, devices.get_synchronized_time(self.device) - start_time

    def run_command(
        self, *arguments: object, cwd: Path | str | None = None, sets_thread_count: bool = True
    ) -> CommandResult:
        """Run `bench` with `arguments` in a subprocess. Exit with its stderr if it fails.

        The command gets this process's thread count if `sets_thread_count`, and otherwise chooses its own.
        """
        environment = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
        environment["EPSBENCH_DATA_DIR"] = str(self.data_directory)
        if sets_thread_count:
            environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        # A child process inherits its parent's peak memory, so a small intermediate process takes the measurement.
        command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, "-m", "epsbench", *map(str, arguments)]
        process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=environment)
        if process.returncode:
            sys.exit(process.stderr)
        stdout, seconds, peak_kib = process.stdout.rsplit(maxsplit=2)
        return CommandResult(float(seconds), int(peak_kib) / 2**20, stdout)


def _run_child_part(name: str, timeout: float) -> str | None:
    """Run this script's part `name` in a new process group, and return the cause of its failure, or None."""
    if timeout <= 0:
        return "no time is left; name this part to run it alone"
    process = subprocess.Popen([sys.executable, *sys.argv, "--child-part", name], process_group=0)
    try:
        return f"exit status {process.returncode}" if process.wait(timeout) else None
    except subprocess.TimeoutExpired:
        return f"timeout after {timeout:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
