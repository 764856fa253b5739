"""The backends compute what the model does. CUDA kernels and graphs are mocked, so these tests run on a CPU."""

import copy
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from epsbench import Threat
from epsbench.core.attack import compute_targeted_margin, margin_loss
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.data.split import Split, TensorImages
from epsbench.runtime.backends import cuda_graphs
from epsbench.runtime.backends.folding import find_foldable_pairs
from epsbench.runtime.backends.loss_scaling import LossScaledFunction, OverflowFlag
from epsbench.runtime.backends.stem import optimize_stem_backward
from epsbench.runtime.optimized import optimize_model
from epsbench.training.graphed_step import GraphedTrainStep
from epsbench.training.loop import Trainer
from support import WrappedModel


def compute_logits_and_gradient(model, images, loss_scale=1.0):
    inputs = images.clone().requires_grad_()
    logits = model(inputs)
    return logits.detach(), torch.autograd.grad((loss_scale * (logits[:, 0] - logits[:, 1])).sum(), inputs)[0]


def assert_same_outputs(model, reference, images, tolerance, loss_scale=1.0):
    actual_outputs = compute_logits_and_gradient(model, images, loss_scale)
    expected_outputs = compute_logits_and_gradient(reference, images, loss_scale)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


def make_small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten(), nn.Linear(144, 10))


def call_each_method(model, batch):
    targets = (batch.labels[:, None] + torch.arange(1, 3)) % 10
    with torch.no_grad():
        logits = model(batch.images)
    return (
        logits,
        model.gradient(batch.images, compute_targeted_margin, batch.labels, targets[:, 0])[1],
        model.gradients(batch.images, compute_targeted_margin, batch.labels, targets)[1],
    )


class HostSyncGuard(TorchDispatchMode):
    """Raises on each operator that makes a GPU's host wait for the device."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_masked = "index" in operator.__name__ and "torch.bool" in str([getattr(x, "dtype", x) for x in args[1]])
        is_data_dependent = torch.Tag.data_dependent_output in operator.tags or "nonzero" in operator.__name__
        assert not (is_masked or is_data_dependent), operator
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("backend", ["reference", "folded", "cuda-graphs", "compile"])
def test_backend_matches_reference_model_on_gpu_path(backend, mock_gpu, aot_eager_compiler, digits):
    model = optimize_model(make_small_network(), digits.images[:4], batch_size=128, backend=backend)
    assert (model.backend_name, model.can_overflow) == (backend, backend != "reference")
    for image_count in (1, 13, 16):
        batch = digits[image_count : 2 * image_count]
        for actual, expected in zip(*(call_each_method(view, batch) for view in (model, model.reference)), strict=True):
            assert (actual - expected).norm() <= 5e-3 * expected.norm()
    assert model(digits.images[:0]).shape == (0, 10)
    assert not model.state.overflow_flag.is_set()


@pytest.mark.parametrize("backend", ["reference", "folded", "cuda-graphs"])
def test_calls_never_synchronize_with_host(backend, mock_gpu, digits):
    model = optimize_model(make_small_network(), digits.images[:4], batch_size=16, backend=backend)
    for view in (model, model.float32):
        call_each_method(view, digits[:37])  # This builds each bucket.
        with HostSyncGuard():
            call_each_method(view, digits[:37])
    assert (model.backend_name, model.float32.backend_name) == (backend, backend)
    with HostSyncGuard(), pytest.raises(AssertionError, match="_local_scalar_dense"):
        model.state.overflow_flag.is_set()


def test_compile_backend_compiles_once_for_each_of_four_buckets(aot_eager_compiler, monkeypatch):
    compiled_sizes = []

    def record_compilation(graph, inputs):
        compiled_sizes.append(next(len(tensor) for tensor in inputs if tensor.ndim == 4))
        return graph

    monkeypatch.setattr("epsbench.runtime.backends.compilation.COMPILER", record_compilation)
    images, labels = torch.rand(70, 1, 2, 2), torch.zeros(70, dtype=torch.long)
    model = optimize_model(nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), images[:4], batch_size=32, backend="compile")
    for image_count in range(1, 71):
        model.gradient(images[:image_count], margin_loss, labels[:image_count])
        with torch.no_grad():
            model(images[:image_count])
    assert sorted(compiled_sizes) == [4, 8, 16, 32]


@pytest.mark.parametrize(
    "wrap_model",
    [
        lambda model: WrappedModel(model, after=lambda logits: {"logits": logits}),
        lambda model: WrappedModel(model, after=lambda logits: (logits, logits[:, :2])),
        lambda model: WrappedModel(model, before=lambda images: images if images.ndim == 4 else images[None]),
        lambda model: WrappedModel(
            nn.Sequential(model[0], nn.Conv2d(4, 4, 1)), after=lambda features: features.view(-1, 144)
        ),
    ],
    ids=["dict", "tuple", "untraceable", "view"],
)
def test_unusual_model_gets_float16_and_graphs_on_gpu_path(wrap_model, mock_gpu, digits):
    model = optimize_model(wrap_model(make_small_network()), digits.images[:4], class_count=10)
    assert (model.backend_name, model.can_overflow) == ("cuda-graphs", True)


def test_folding_skips_convolution_with_second_consumer():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.norm1 = nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)
            self.conv2, self.norm2 = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)

        def forward(self, images):
            features = self.conv1(images)
            return self.norm2(self.conv2(self.norm1(features) + features))

    assert find_foldable_pairs(Branching()) == {"conv2": "norm2"}


@pytest.mark.parametrize("shape", [(3, 8, 6), (1, 2, 2), (3, 7, 8)])
def test_optimized_stem_preserves_gradients(shape):
    original = nn.Sequential(nn.Conv2d(shape[0], 5, 3, 2, 1), nn.ReLU(inplace=True))
    optimized, images = copy.deepcopy(original), torch.rand(4, *shape, requires_grad=True)
    optimize_stem_backward(optimized)
    expected, actual = (
        torch.autograd.grad(model(images).square().sum(), [images, *model.parameters()])
        for model in (original, copy.deepcopy(optimized))
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("hidden_scale", "output_scale", "loss_scale", "overflows"),
    [(1, 1, 1e-12, False), (1, 1, 1e9, False), (1e6, 1, 1, True), (1e-3, 1e4, 1, True)],
    ids=["small loss", "large loss", "forward overflow", "backward overflow"],
)
def test_float16_is_accurate_unless_overflow_flag_is_set(hidden_scale, output_scale, loss_scale, overflows):
    torch.manual_seed(0)
    hidden_weight, output_weight = hidden_scale * torch.randn(12, 6), output_scale * torch.randn(6, 3)
    images, flag = torch.rand(5, 3, 2, 2), OverflowFlag(torch.device("cpu"))

    def make_function(dtype):
        return lambda images: (images.flatten(1).to(dtype) @ hidden_weight.to(dtype) @ output_weight.to(dtype)).float()

    function = LossScaledFunction(make_function(torch.float16), flag)
    compute_logits_and_gradient(function, images, loss_scale)
    assert flag.is_set() == overflows
    if not overflows:
        assert_same_outputs(function, make_function(torch.float32), images, tolerance=5e-3, loss_scale=loss_scale)


def test_warm_up_and_captures_share_one_stream_of_current_device(monkeypatch):
    cuda = MagicMock()
    monkeypatch.setattr(torch, "cuda", cuda)
    recorder = cuda_graphs.GraphRecorder()
    recorder.warm_up(lambda: None)
    recorder.capture_graph(lambda: None)
    cuda.Stream.assert_called_once_with()
    cuda.graph.assert_called_once_with(cuda.CUDAGraph.return_value, stream=cuda.Stream.return_value)


def test_host_sync_check_reports_cause_and_restores_debug_mode(monkeypatch):
    cuda = MagicMock()
    monkeypatch.setattr(torch, "cuda", cuda)
    with pytest.raises(cuda_graphs.BackendNotApplicableError, match="a synchronizing CUDA operation"):
        cuda_graphs.reject_host_sync(MagicMock(side_effect=RuntimeError("called a synchronizing CUDA operation")))
    cuda.set_sync_debug_mode.assert_called_with(cuda.get_sync_debug_mode.return_value)


def test_graphed_model_gradients_are_correct_after_interleaved_calls(mock_gpu, robust_model, digits):
    def compute_gradients(model):
        batches = [digits.images[rows].clone().requires_grad_() for rows in (slice(5), slice(5, 16), slice(40))]
        return torch.autograd.grad(sum(model(batch).square().sum() for batch in batches), batches)

    robust_model.requires_grad_(False)
    actual = compute_gradients(cuda_graphs.GraphedModel(robust_model))
    torch.testing.assert_close(actual, compute_gradients(robust_model), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("capture_fails", [False, True])
def test_graphed_training_matches_eager_training_exactly(capture_fails, mock_gpu, digits, monkeypatch, caplog):
    if capture_fails:
        monkeypatch.setattr(mock_gpu, "capture_graph", MagicMock(side_effect=RuntimeError("capture invalidated")))

    def train_model(uses_graphs):
        recipe = Recipe(arch="small-cnn", epochs=1, batch_size=32, crop=1, validation=0)
        data = Split.from_images(TensorImages(digits.images), digits.labels)
        trainer = Trainer(Plugins().defenses["pgd"](steps=2), recipe, data, 10, Threat(eps=0.1), 0, torch.device("cpu"))
        trainer._run_step = GraphedTrainStep(trainer.train_step) if uses_graphs else trainer.train_step
        return trainer.fit()

    eager, graphed = train_model(uses_graphs=False), train_model(uses_graphs=True)
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict(), atol=0, rtol=0)
    assert graphed.history[0].cost.backward_passes == eager.history[0].cost.backward_passes == 3 * 360
    assert caplog.text.count("capture invalidated") == int(capture_fails)
