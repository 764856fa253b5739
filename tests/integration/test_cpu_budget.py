"""`bench run` gives tiny models one thread, and spreads their jobs over processes."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from epsbench.api import build_run_config
from epsbench.execution import cpu_budget, executors
from support import CHECKPOINT_ARGS, DIGITS_WEIGHTS, get_deterministic_results, run_json, run_quietly, wait_until

ARGUMENTS = [*CHECKPOINT_ARGS, "--attack", "fgsm,pgd-3", "--n", 30, "--device", "cpu"]


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    """Mock the thread count, because a real second thread makes tests slow on a busy machine."""
    thread_counts = [2]
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)


def list_thread_counts(directory):
    return {json.loads(path.read_bytes())["machine"]["threads"] for path in Path(directory, "shards").glob("*.json")}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, True), ({"workers": 2}, True), ({"arch": "wrn-10-2"}, False), ({"image_size": 32}, False)],
    ids=str,
)
def test_only_tiny_models_prefer_one_thread(options, expected):
    config = build_run_config({"defense": "natural", "device": "cpu", **options})
    assert cpu_budget.prefers_one_thread(config) == expected
    assert cpu_budget.can_add_workers(config) == ("workers" not in options)


@pytest.mark.parametrize(
    ("pass_counts", "core_count", "expected"),
    [([], 2, 0), ([10**7, 10**4], 2, 0), ([10**6] * 2, 1, 0), ([10**6] * 2, 8, 1), ([10**6] * 50, 64, 3)],
)
def test_workers_start_only_if_they_repay_their_start_up(pass_counts, core_count, expected):
    jobs = [SimpleNamespace(pass_count=count) for count in pass_counts]
    assert cpu_budget.choose_extra_worker_count(jobs, core_count) == expected


def test_explicit_thread_count_and_python_api_keep_their_threads(monkeypatch):
    run_json(*ARGUMENTS, "--out", "command")
    assert (list_thread_counts("command"), torch.get_num_threads()) == ({1}, 2)
    run_quietly(arch="small-cnn", weights=DIGITS_WEIGHTS, attack="clean", n=5, device="cpu", out="api")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    run_json(*ARGUMENTS, "--out", "explicit")
    assert list_thread_counts("api") == list_thread_counts("explicit") == {2}


def test_parent_and_worker_share_jobs_without_changing_results(monkeypatch):
    expected = run_json(*ARGUMENTS, "--workers", 1, "--out", "inline")
    run_job, parent_jobs = executors.run_job, []

    def run_job_after_worker(job, *arguments):
        wait_until(lambda: len(list(Path("runs/shards").glob("*.json"))) == 2, SimpleNamespace(poll=lambda: None))
        parent_jobs.append(job.title)
        return run_job(job, *arguments)

    monkeypatch.setattr(cpu_budget, "_WORKER_START_PASS_COUNT", 1)
    monkeypatch.setattr(executors, "run_job", run_job_after_worker)
    assert get_deterministic_results(run_json(*ARGUMENTS)) == get_deterministic_results(expected)
    assert parent_jobs == ["pgd-3 on given"]


def test_run_does_not_wait_for_starting_worker(monkeypatch):
    monkeypatch.setattr(cpu_budget, "_WORKER_START_PASS_COUNT", 1)
    monkeypatch.setattr(executors.WorkerProcess, "start", lambda self: self._get_pool().submit(time.sleep, 3600))
    assert run_json(*ARGUMENTS)["complete"]
