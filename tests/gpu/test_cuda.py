"""Tests of the CUDA code paths. They are skipped without a CUDA device."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch

import epsbench
from epsbench import Threat
from epsbench.core.attack import compute_targeted_margin, margin_loss
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.data.builtin import BuiltinDataset
from epsbench.doctor.backends import check_backends
from epsbench.doctor.training import compare_captured_step
from epsbench.runtime.backends.cuda_graphs import reject_host_sync
from epsbench.runtime.optimized import optimize_model
from epsbench.training.loop import Trainer
from support import Linear, WrappedModel, evaluate_attack, make_linear_problem

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def make_trainer(defense_name, epoch_count, data_directory):
    recipe = Recipe(arch="small-cnn", epochs=epoch_count, batch_size=64, lr=0.05, crop=0, flip=False, validation=0)
    data, defense_class = BuiltinDataset("digits", data_directory).train, Plugins().defenses[defense_name]
    defense = defense_class.parse(defense_class.presets.get("digits", {}))
    return Trainer(defense, recipe, data, 10, Threat(eps=0.1), 0, torch.device("cuda"))


def test_graph_replay_matches_reference_gradients(robust_model, digits):
    def get_target_logits(logits, _labels, target):
        return logits.gather(1, target[:, None])

    images, labels = digits.images.cuda(), digits.labels.cuda()
    model = optimize_model(copy.deepcopy(robust_model), images[:4])
    assert (model.backend_name, model.can_overflow) == ("cuda-graphs", True)
    expected_outputs = model.unoptimized.gradient(images, margin_loss, labels)
    for view, tolerance in ((model.exact, 0.05), (model, 0.3)):
        for actual, expected in zip(view.gradient(images, margin_loss, labels), expected_outputs, strict=True):
            assert (actual - expected).norm() < tolerance * expected.norm()
    targets = torch.stack([labels, torch.zeros_like(labels)], dim=1)
    actual, expected = (
        view.gradients(images, get_target_logits, labels, targets)[1] for view in (model, model.unoptimized)
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("attack", ["pgd-20", "race", "apgd-t"])
def test_robust_accuracy_on_cuda_matches_cpu(attack, robust_model, digits):
    cpu_result, cuda_result = (
        evaluate_attack(robust_model, digits.images, digits.labels, attack, 0.15, device=device)
        for device in ("cpu", "cuda")
    )
    assert abs(cpu_result["accuracy"] - cuda_result["accuracy"]) <= 0.01


@pytest.mark.parametrize("defense_name", Plugins().defenses.list_names())
def test_captured_training_step_matches_eager_step(defense_name):
    torch.manual_seed(0)
    compare_captured_step(Plugins().defenses[defense_name].parse({}), torch.device("cuda"))


def test_augmentations_extra_data_and_phases_train_as_graphs(tmp_path):
    data = BuiltinDataset("digits", tmp_path).train
    np.savez("pool.npz", image=data.load_batch().images, label=data.labels)
    settings = {"augmentation": "idbh,cutout,cutmix,mixup", "extra_data": "pool.npz", "eps_warmup": 1, "flip": False}
    recipe = Recipe(arch="small-cnn", epochs=6, batch_size=64, lr=0.05, validation=100, **settings)
    defense = Plugins().defenses["fast"](awp=0.005, awp_start=2)
    trainer = Trainer(defense, recipe, data, 10, Threat(eps=0.05), 0, torch.device("cuda"))
    history = trainer.fit().history
    assert trainer._run_step.capture_error is None
    assert [epoch.cost.forward_passes // len(trainer.train_data) for epoch in history] == [2, 2, 3, 3, 3, 3]
    assert history[-1].clean > 0.5


def test_two_ranks_train_on_cuda():
    devices = "cuda:0,cuda:1" if torch.cuda.device_count() > 1 else "cuda:0,cuda:0"
    results = epsbench.run(defense="fast", attack="clean", epochs=3, world_size=2, device=devices, workers=1)
    assert results.accuracy("clean") > 0.9


@pytest.mark.parametrize("backend", ["folded", "cuda-graphs"])
def test_backend_matches_reference_model(backend):
    assert [result for result in check_backends(torch.device("cuda"), backend) if result.status != "passed"] == []


@pytest.mark.parametrize("backend", ["reference", "folded", "cuda-graphs", "compile"])
def test_calls_never_synchronize_with_host(backend, robust_model, digits):
    images, labels = digits.images[:50].cuda(), digits.labels[:50].cuda()
    model = optimize_model(robust_model, images[:4], batch_size=512, backend=backend)

    def call_each_method():
        model(images)
        model.gradient(images, margin_loss, labels)
        model.gradients(images, compute_targeted_margin, labels, torch.stack([labels, labels.flip(0)], dim=1))

    call_each_method()  # This builds each bucket.
    reject_host_sync(call_each_method)
    assert model.backend_name == backend


def test_generator_works_after_failed_capture():
    """An invalidated capture can affect later CUDA calls, so this runs in its own process."""
    script = (
        "import contextlib, torch; from epsbench.runtime.backends.cuda_graphs import GraphRecorder\n"
        "value = torch.ones(1, device='cuda')\n"
        "with contextlib.suppress(RuntimeError): GraphRecorder().capture_graph(lambda: (value + 1).item())\n"
        "assert torch.cuda.current_stream() == torch.cuda.default_stream()\n"
        "assert torch.rand(4, device='cuda').sum().item() > 0"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_training_and_attacks_succeed_on_cuda():
    results = epsbench.run(defense="ssds-p", attack="race,transfer,eps-sweep", device="cuda", progress=False)
    assert not results.failures
    assert 0.8 < results.accuracy("race") < results.accuracy("clean")


def test_robust_accuracy_is_unchanged_by_host_sync(robust_model, digits):
    branching_model = WrappedModel(robust_model, before=lambda images: images if images.max() < 2 else images / 255)
    expected, actual = (
        evaluate_attack(model, digits.images, digits.labels, "race", 0.15, device="cuda")
        for model in (robust_model, branching_model)
    )
    assert abs(expected["accuracy"] - actual["accuracy"]) <= 0.01
    assert not actual["flags"]


def test_out_of_memory_error_halves_batch_size(digits):
    def raise_oom_above_limit(images):
        return images + images.new_zeros(2**40 if len(images) > 32 else 1)[0]

    linear = Linear(digits.images.shape[1:], 10)
    model = optimize_model(WrappedModel(linear, before=raise_oom_above_limit), digits.images[:4].cuda(), batch_size=128)
    torch.testing.assert_close(model(digits.images.cuda()), linear(digits.images.cuda()), atol=0.05, rtol=0)
    assert model.batch_size == 32


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.06)])
def test_race_matches_closed_form_on_linear_model(norm, eps):
    model, images, labels = make_linear_problem(n=400)
    expected = model.compute_survivors(images, labels, norm, eps)
    assert evaluate_attack(model, images, labels, "race", eps, norm=norm, device="cuda")["survivors"] == expected


def test_resumed_training_matches_uninterrupted_training(tmp_path):
    def interrupt_after_second_epoch(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    checkpoint_path = tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        make_trainer("ssds-p", 4, tmp_path).fit(checkpoint_path, after_epoch=interrupt_after_second_epoch)
    resumed = make_trainer("ssds-p", 4, tmp_path).fit(checkpoint_path)
    uninterrupted = make_trainer("ssds-p", 4, tmp_path).fit()
    assert resumed.history[-1].loss == pytest.approx(uninterrupted.history[-1].loss, rel=0.2, abs=0.02)


@pytest.mark.parametrize("attack", ["fab-t", "autoattack"])
def test_autoattack_matches_closed_form_without_flags(attack):
    model, images, labels = make_linear_problem(n=400)
    settings = {"attack.iterations": 20}
    if attack == "autoattack":
        settings["attack.queries"] = 50
    result = evaluate_attack(model, images, labels, attack, 0.01, device="cuda", set=settings)
    assert (result["survivors"], result["flags"]) == (model.compute_survivors(images, labels, "linf", 0.01), [])


def test_rnn_robust_accuracy_on_cuda_matches_cpu(digits):
    class RowLstm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.LSTM(8, 10, batch_first=True)

        def forward(self, images):
            return self.rnn(images[:, 0] - 0.3)[0].sum(dim=1)

    torch.manual_seed(0)
    model = RowLstm()
    labels = model(digits.images).argmax(dim=1)
    cpu_result, cuda_result = (
        evaluate_attack(model, digits.images, labels, "pgd-10", 0.05, device=device) for device in ("cpu", "cuda")
    )
    assert cuda_result["accuracy"] == pytest.approx(cpu_result["accuracy"], abs=0.01)


@pytest.mark.parametrize(("export_device", "run_device"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_exported_program_runs_on_another_device(export_device, run_device):
    model, images, labels = make_linear_problem()
    expected = model.compute_survivors(images, labels, "linf", 0.01)
    wrapped = WrappedModel(model, before=lambda batch: batch * torch.ones(1, device=batch.device)).to(export_device)
    torch.export.save(torch.export.export(wrapped, (images[:6].to(export_device),)), "model.pt2")
    data = {"x_test": images, "y_test": labels}
    results = epsbench.run(model="model.pt2", dataset=data, eps=0.01, device=run_device, progress=False)
    assert results.cells[1]["survivors"] == expected
