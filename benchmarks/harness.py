"""Measures the `bench` command: start-up, cache reuse, use of cores, planning, workers, publishing and streaming."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

import epsbench
from common import BenchmarkRunner
from epsbench.core.records import Evaluation, Training, get_file_name

_RELEASE_COMMIT = "278d05e"
_MAIN_COMMAND = ("run", "--defense", "ssds-p", "--attack", "all")
_POOLING_MODEL_SOURCE = """
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
"""


def measure_main_command(runner: BenchmarkRunner) -> None:
    help_seconds = min(runner.run_command("--help").seconds for _ in range(3))
    runner.record_metric("bench --help, seconds", help_seconds, maximum=0.5)
    with tempfile.TemporaryDirectory() as directory:
        for name, max_seconds in ("First run", 120), ("Cached rerun", 10):
            result = runner.run_command(*_MAIN_COMMAND, cwd=directory, sets_thread_count=False)
            runner.record_metric(f"{name}, seconds", result.seconds, maximum=max_seconds, peak_gib=result.peak_gib)


def measure_two_cores(runner: BenchmarkRunner) -> None:
    """Time the README's first command on two cores: against the first release, and with one core busy."""

    def time_command(commit: str | None = None) -> float:
        with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ):
            if commit:
                os.environ["PYTHONPATH"] = f"{directory}/release"
                package = f"git+{Path(__file__).resolve().parents[1].as_uri()}@{commit}"
                options = "--quiet", "--no-deps", "--target", os.environ["PYTHONPATH"]
                subprocess.run([sys.executable, "-m", "pip", "install", *options, package], check=True)
            return runner.run_command(*_MAIN_COMMAND, "--device", "cpu", cwd=directory, sets_thread_count=False).seconds

    available_cores = sorted(os.sched_getaffinity(0))
    if len(available_cores) < 2:
        sys.exit(f"this part needs two cores, but has {len(available_cores)}")
    os.sched_setaffinity(0, available_cores[:2])  # Child processes inherit the affinity.
    try:
        seconds, release_seconds = time_command(), time_command(_RELEASE_COMMIT)
        runner.record_metric(
            "Speedup on two cores over the first release",
            release_seconds / seconds,
            minimum=1.25,
            seconds=seconds,
            release_seconds=release_seconds,
        )
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
            try:
                os.sched_setaffinity(busy_process.pid, available_cores[:1])
                busy_seconds = time_command()
            finally:
                busy_process.kill()
        runner.record_metric("Slowdown with one core busy", busy_seconds / seconds, maximum=2, seconds=busy_seconds)
    finally:
        os.sched_setaffinity(0, available_cores)


def measure_planning(runner: BenchmarkRunner) -> None:
    with tempfile.TemporaryDirectory() as directory:
        study_path = Path(directory, "grid.toml")
        grid = f"{{ name = 'trades', grid = {{ beta = {list(range(50))}, steps = [3, 5, 7, 10] }} }}"
        study_path.write_text(f"seeds = [0, 1, 2, 3, 4]\ndefenses = [{grid}]\nattacks = ['race', 'pgd-20']")
        epsbench.plan(defense="trades", out=directory)  # This warm-up keeps imports out of the timing.
        start_time = time.perf_counter()
        jobs = epsbench.plan(study=study_path, out=directory)
        seconds = time.perf_counter() - start_time
        runner.record_metric("Planning 1,000 trainings, seconds", seconds, maximum=2, job_count=len(jobs))


def measure_worker_speedup(runner: BenchmarkRunner) -> None:
    """Compare two workers with one. The target assumes `--threads 1`."""
    command = "run --defense pgd,fast --attack race,pgd-20,cw --seed 0,1,2,3,4,5,6,7 --device cpu"
    seconds = {}
    for worker_count in (1, 2):
        with tempfile.TemporaryDirectory() as directory:
            result = runner.run_command(*command.split(), "--workers", worker_count, cwd=directory)
        seconds[worker_count] = result.seconds
    runner.record_metric(
        "Speedup of two workers over one",
        seconds[1] / seconds[2],
        minimum=1.7,
        one_worker_seconds=seconds[1],
        two_worker_seconds=seconds[2],
    )


def measure_publishing(runner: BenchmarkRunner) -> None:
    """Publish the records of one real run, copied under 250 model names with randomized outcomes."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        records = epsbench.run(defense="fgsm", attack="race,pgd-20", out=f"{directory}/real", progress=False).records
        for index in range(250):
            model = records[0].model.model_copy(update=dict.fromkeys(("name", "family", "training"), f"copy-{index}"))
            robust_mask = rng.random(360) < rng.uniform(0.5, 1)
            for record in records:
                duplicate: Evaluation | Training = record.model_copy(update={"model": model})
                if isinstance(duplicate, Evaluation) and duplicate.role != "clean":
                    robust_radius_counts = (robust_mask * duplicate.outcome.withstood).tolist()
                    outcome = duplicate.outcome.model_copy(update={"withstood": robust_radius_counts})
                    duplicate = duplicate.model_copy(update={"outcome": outcome})
                duplicate.save(Path(directory, "runs", "records", get_file_name(duplicate)))
        seconds = runner.run_command("publish", cwd=directory).seconds
        runner.record_metric("Publishing 1,000 records, seconds", seconds, maximum=10)


def measure_streaming_memory(runner: BenchmarkRunner) -> None:
    peak_gib = {}
    for image_count in (300, 3000):
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "net.py").write_text(_POOLING_MODEL_SOURCE)
            for index in range(image_count):
                path = Path(directory, "images", "ab"[index % 2], f"{index}.jpg")
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (500, 375), (index % 256, 90, 160)).save(path)
            command = "run --model net.py:build --dataset images --image-size 224 --attack fgsm"
            peak_gib[image_count] = runner.run_command(*command.split(), cwd=directory).peak_gib
    runner.record_metric(
        "Peak memory on 3,000 image files relative to 300",
        peak_gib[3000] / peak_gib[300],
        maximum=1.1,
        peak_gib=peak_gib[3000],
    )


if __name__ == "__main__":
    parts = {
        "main": measure_main_command,
        "cores": measure_two_cores,
        "planning": measure_planning,
        "workers": measure_worker_speedup,
        "publishing": measure_publishing,
        "streaming": measure_streaming_memory,
    }
    BenchmarkRunner(__doc__, parts).run_parts()
