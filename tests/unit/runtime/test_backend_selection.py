"""Backend selection falls back to a working implementation, and logs each fallback with its cause."""

import logging
import threading
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn

from epsbench import InputError
from epsbench.core.attack import margin_loss
from epsbench.runtime import devices, fallback, selection
from epsbench.runtime.backends import compilation, cuda_graphs, folding
from epsbench.runtime.optimized import optimize_model
from support import WrappedModel


@pytest.fixture(autouse=True)
def capture_info_logs(caplog):
    caplog.set_level(logging.INFO, fallback.__name__)


@pytest.fixture
def probe(digits):
    return digits.images[:4]


def get_only_record(caplog, level):
    (record,) = caplog.records
    assert record.levelno == level
    return record


def add_lock(model):
    model.lock = threading.Lock()
    return model


def add_branch(model):
    return WrappedModel(model, before=lambda images: images if images.max() < 2 else images / 255)


def add_numpy_round_trip(model):
    return WrappedModel(model, before=lambda images: torch.from_numpy(images.detach().numpy()))


def add_noise(model):
    return WrappedModel(model, before=lambda images: images + 0.1 * torch.randn_like(images))


def add_nan_logits(model):
    return WrappedModel(model, after=lambda logits: logits * torch.nan)


def make_model_with_view(_model):
    return WrappedModel(
        nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3)), after=lambda features: features.view(-1, 64)
    )


def test_supported_model_logs_no_fallback(robust_model, probe, caplog):
    model = optimize_model(robust_model, probe)
    assert model.backend_name == "folded"
    assert not caplog.records


@pytest.mark.parametrize(
    ("make_model", "cause"),
    [
        (add_branch, "cannot be traced: TraceError"),
        (add_numpy_round_trip, "cannot be traced"),
        (add_lock, "cannot be copied: TypeError"),
        (add_noise, "stochastic"),
        (add_nan_logits, "logits are not finite"),
        (make_model_with_view, "Tensor.view"),
    ],
)
def test_unsupported_model_falls_back_without_warning(make_model, cause, robust_model, probe, caplog):
    model = optimize_model(make_model(robust_model), probe)
    assert (model.backend_name, model.float32) == ("reference", model)
    message = get_only_record(caplog, logging.INFO).getMessage()
    assert "backend=folded" in message
    assert cause in message


def test_backend_bug_falls_back_and_warns_with_exception(robust_model, probe, caplog, monkeypatch):
    error = KeyError("conv1")
    monkeypatch.setattr(folding, "optimize_stem_backward", MagicMock(side_effect=error))
    model = optimize_model(robust_model, probe)
    assert model.backend_name == "reference"
    record = get_only_record(caplog, logging.WARNING)
    assert record.exc_info[1] is error
    assert "KeyError: 'conv1'" in record.getMessage()


@pytest.mark.parametrize(
    ("corrupt_logits", "cause"),
    [
        (lambda logits: 1.5 * logits, "logits have relative error 0.5, above tolerance=0.0001"),
        (lambda logits: logits * torch.nan, "logits have relative error nan"),
        (lambda logits: 2 * logits - logits.detach(), "gradients have relative error 1, above tolerance=0.05"),
    ],
)
def test_inaccurate_backend_falls_back_and_warns(corrupt_logits, cause, robust_model, probe, caplog, monkeypatch):
    monkeypatch.setattr(folding, "run_autocast", lambda model, images, dtype: corrupt_logits(model(images)))
    model = optimize_model(robust_model, probe)
    assert model.backend_name == "reference"
    assert cause in get_only_record(caplog, logging.WARNING).getMessage()


def test_inaccurate_bfloat16_falls_back_to_folded_float32(robust_model, probe, caplog, monkeypatch):
    run_autocast = folding.run_autocast

    def negate_in_bfloat16(model, images, dtype):
        logits = run_autocast(model, images, dtype)
        return -logits if dtype == torch.bfloat16 else logits

    monkeypatch.setattr(selection, "prefers_bfloat16", lambda device, shape: True)
    monkeypatch.setattr(folding, "run_autocast", negate_in_bfloat16)
    model = optimize_model(robust_model, probe)
    assert (model.backend_name, model.float32) == ("folded", model)
    assert "dtype=torch.bfloat16" in get_only_record(caplog, logging.WARNING).getMessage()


def test_dict_output_gets_bfloat16_on_cpu_only_from_forced_backend(robust_model, probe, monkeypatch):
    monkeypatch.setattr(selection, "prefers_bfloat16", lambda device, shape: True)
    network = WrappedModel(robust_model, after=lambda logits: {"logits": logits})
    automatic, forced = (optimize_model(network, probe, backend=backend) for backend in ("auto", "folded"))
    assert automatic.function.implementation.dtype == torch.float32
    assert forced.function.implementation.dtype == torch.bfloat16


def test_host_sync_falls_back_from_cuda_graphs_to_bucketed_folded(
    mock_gpu, robust_model, digits, probe, caplog, monkeypatch
):
    batch_sizes = []

    def record_batch_size(model, images, dtype):
        batch_sizes.append(len(images))
        return model.float()(images)

    error = cuda_graphs.BackendNotApplicableError("host sync")
    monkeypatch.setattr(cuda_graphs, "reject_host_sync", MagicMock(side_effect=error))
    monkeypatch.setattr(folding, "run_autocast", record_batch_size)
    model = optimize_model(robust_model, probe, batch_size=512)
    assert "from backend=cuda-graphs" in get_only_record(caplog, logging.INFO).getMessage()
    batch_sizes.clear()
    model(digits.images[:5])
    assert (model.backend_name, batch_sizes) == ("folded", [8])


def test_cpu_selection_reads_no_timer(robust_model, probe, monkeypatch):
    monkeypatch.setattr(devices, "get_synchronized_time", lambda device: pytest.fail("the selection was timed"))
    assert {optimize_model(robust_model, probe, pass_count=count).backend_name for count in (0, 10**12)} == {"folded"}


@pytest.mark.parametrize(
    ("pass_count", "seconds_per_batch", "expected_backend"),
    [
        (100, [], "folded"),
        (10**5, [], "cuda-graphs"),
        (10**7, [1e-4], "cuda-graphs"),
        (10**7, [1e-2, 1e-2], "cuda-graphs"),
        (10**7, [1e-2, 5e-3], "compile"),
    ],
)
def test_auto_keeps_backend_only_if_job_repays_its_set_up(
    pass_count, seconds_per_batch, expected_backend, mock_gpu, aot_eager_compiler, robust_model, probe, monkeypatch
):
    timer = MagicMock(side_effect=seconds_per_batch)
    monkeypatch.setattr(devices, "measure_seconds", timer)
    monkeypatch.setattr(compilation.CompileBackend, "build_function", folding.FoldedBackend.build_function)
    assert optimize_model(robust_model, probe, batch_size=16, pass_count=pass_count).backend_name == expected_backend
    assert timer.call_count == len(seconds_per_batch)


def plant_late_failure(monkeypatch, corrupt_logits):
    """Apply `corrupt_logits` to the graphs of batches of more than 8 images."""
    run_graphs = cuda_graphs.GraphedModel.__call__

    def run_corrupt_graphs(self, images):
        logits = run_graphs(self, images)
        return corrupt_logits(logits) if len(images) > 8 else logits

    monkeypatch.setattr(cuda_graphs.GraphedModel, "__call__", run_corrupt_graphs)


@pytest.mark.parametrize(
    ("corrupt_logits", "cause"),
    [
        (MagicMock(side_effect=RuntimeError("capture invalidated")), "RuntimeError: capture invalidated"),
        (lambda logits: logits.roll(1, dims=0), "its logits have relative error"),
    ],
)
def test_failure_at_new_batch_size_falls_back_and_warns_once(
    corrupt_logits, cause, mock_gpu, robust_model, digits, probe, caplog, monkeypatch
):
    plant_late_failure(monkeypatch, corrupt_logits)
    model, batch = optimize_model(robust_model, probe, batch_size=64), digits[:16]
    model(probe)
    assert (model.backend_name, caplog.records) == ("cuda-graphs", [])
    for _ in range(2):
        logits, _ = model.gradient(batch.images, margin_loss, batch.labels)
        torch.testing.assert_close(logits, robust_model(batch.images), atol=0.05, rtol=0)
    assert cause in get_only_record(caplog, logging.WARNING).getMessage()
    assert (model.backend_name, model.state.used_backends) == ("folded", {"cuda-graphs", "folded"})


def test_forced_backend_never_falls_back_to_another(mock_gpu, robust_model, digits, probe, monkeypatch):
    plant_late_failure(monkeypatch, MagicMock(side_effect=RuntimeError("capture invalidated")))
    model = optimize_model(robust_model, probe, batch_size=64, backend="cuda-graphs")
    with pytest.raises(InputError, match="cannot use backend=cuda-graphs: RuntimeError: capture invalidated"):
        model(digits.images[:16])


@pytest.mark.parametrize(
    ("backend", "make_model", "cause"),
    [
        ("folded", add_branch, "cannot be traced"),
        ("folded", add_noise, "stochastic"),
        ("cuda-graphs", lambda model: model, "needs a CUDA device"),
        ("compile", add_branch, "cannot be compiled as one graph"),
    ],
)
def test_forced_backend_that_does_not_apply_raises(backend, make_model, cause, aot_eager_compiler, robust_model, probe):
    with pytest.raises(InputError, match=f"cannot use backend={backend}: .*{cause}"):
        optimize_model(make_model(robust_model), probe, backend=backend)


def test_invalid_images_raise_without_fallback(robust_model, probe, caplog):
    model = optimize_model(robust_model, probe)
    with pytest.raises(RuntimeError):
        model(probe[..., :3, :3])
    assert (model.backend_name, caplog.records) == ("folded", [])
