"""`bench doctor` passes on a correct runtime, and exits with status 1 on each planted fault."""

import json

import pytest
import torch

from epsbench.core.registry import Plugins
from epsbench.doctor import attack, backends, runner
from epsbench.doctor.training import compare_captured_step
from epsbench.runtime.agreement import DisagreementError
from epsbench.runtime.backends.folding import FoldedBackend
from support import get_usage_error, invoke_cli

CPU = torch.device("cpu")


def run_doctor(status):
    return json.loads(invoke_cli("doctor", "--device", "cpu", "--json", status=status).stdout)


def test_doctor_passes_and_explains_each_skip():
    output = run_doctor(status=0)
    skipped = {check["name"]: check["detail"] for check in output["checks"] if check["status"] == "skipped"}
    assert skipped.keys() == {"cuda-graphs", "compile", "captured training step"}
    assert output["passed"] and all(skipped.values())
    speeds = {check["name"]: check["images_per_second"] for check in output["checks"] if check["status"] == "passed"}
    assert {"folded, float32, pre-activation SiLU", "race against a closed form, l2"} <= speeds.keys()
    assert min(speeds.values()) > 0


def test_doctor_rejects_backend_of_another_device():
    assert "needs a CUDA device" in get_usage_error("doctor", "--device", "cpu", "--backend", "cuda-graphs")


@pytest.mark.parametrize(
    ("corrupt_logits", "detail"),
    [
        (lambda logits: 2 * logits - logits.detach(), "its gradients have relative error"),
        (lambda logits: logits.roll(len(logits) // 32, dims=0), "batch_size=50, its logits have relative error"),
    ],
)
def test_wrong_backend_makes_doctor_exit_1(corrupt_logits, detail, monkeypatch):
    def build_wrong_function(self, reference, probe, dtype):
        return lambda images: corrupt_logits(reference(images))

    monkeypatch.setattr(FoldedBackend, "build_function", build_wrong_function)
    monkeypatch.setattr(runner, "check_default_attack", lambda device, backend: [])
    output = run_doctor(status=1)
    assert not output["passed"]
    for check in output["checks"]:
        assert (check["status"] == "failed") == check["name"].startswith("folded")
        assert check["status"] != "failed" or detail in check["detail"]


def test_ineffective_attack_fails_closed_form_check(monkeypatch):
    monkeypatch.setattr(Plugins().attacks["race"], "propose", lambda self, model, batch, threat: batch.images)
    results = list(attack.check_default_attack(CPU, "auto"))
    assert [result.status for result in results] == ["failed", "failed"]
    assert all("it missed" in result.detail for result in results)


def test_backend_and_attack_checks_pass_on_gpu_path(mock_gpu, monkeypatch):
    monkeypatch.setattr(backends, "_BATCH_SIZES", (1, 7))
    monkeypatch.setattr(backends.devices, "measure_seconds", lambda *arguments, **options: 1.0)
    results = [*backends.check_backends(CPU, "cuda-graphs"), *attack.check_default_attack(CPU, "auto")]
    assert [result for result in results if result.status != "passed"] == []
    assert "cuda-graphs, float16, ReLU" in {result.name for result in results}


@pytest.mark.parametrize(
    ("defense_name", "optimizer_name"), [("fast", "sgd"), ("ssds-p", "sgd"), ("natural", "adamw"), ("natural", "muon")]
)
def test_captured_step_check_passes_on_exact_replay(defense_name, optimizer_name, mock_gpu):
    compare_captured_step(Plugins().defenses[defense_name].parse({}), CPU, optimizer_name)


def test_captured_step_check_detects_replay_with_constant_random_draws(mock_gpu, monkeypatch):
    def capture_with_constant_draws(self, operation):
        generator_state = torch.get_rng_state()
        return lambda: (torch.set_rng_state(generator_state), operation())

    monkeypatch.setattr(mock_gpu, "capture_graph", capture_with_constant_draws)
    with pytest.raises(DisagreementError, match="of its update's norm"):
        compare_captured_step(Plugins().defenses["fast"].parse({}), CPU)


def test_captured_step_check_detects_failed_capture(mock_gpu, monkeypatch):
    monkeypatch.setattr(mock_gpu, "capture_graph", lambda self, operation: 1 / 0)
    with pytest.raises(DisagreementError, match="cannot be captured: ZeroDivisionError"):
        compare_captured_step(Plugins().defenses["natural"].parse({}), CPU)
