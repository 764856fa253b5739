"""Each optimizer's update, against torch's unfused classes and against the singular value decomposition."""

import copy

import pytest
import torch
import torch.nn.functional as F

import epsbench
from epsbench import Setup, Threat
from epsbench.core.recipe import Recipe
from epsbench.models.architectures import build_model
from epsbench.training.muon import Muon, orthogonalize_matrix
from epsbench.training.step import TrainStep
from epsbench_defenses.baselines import Natural

CONSTANT_RECIPE = Recipe(schedule="step", milestones=(), crop=0, flip=False, batch_size=64)


def train_three_steps(model, digits, **settings):
    setup = Setup(Threat(eps=0.1), 64, (1, 8, 8), 10, 64, 3)
    train_step = TrainStep(model, Natural(), CONSTANT_RECIPE.apply_settings(settings), setup, torch.device("cpu"))
    for _ in range(3):
        train_step(digits.images[:64], digits.labels[:64], digits.indices[:64])


def split_by_decay(model):
    matrices, vectors = ([each for each in model.parameters() if (each.ndim > 1) == flag] for flag in (True, False))
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0}]


@pytest.mark.parametrize(
    ("settings", "build_reference"),
    [
        (
            {"nesterov": True, "lr": 0.01, "weight_decay": 1, "decay_norms": False},
            lambda model: torch.optim.SGD(split_by_decay(model), 0.01, 0.9, weight_decay=1, nesterov=True),
        ),
        (
            {"optimizer": "adamw", "weight_decay": 5},
            lambda model: torch.optim.AdamW(model.parameters(), 0.001, weight_decay=5),
        ),
    ],
    ids=["sgd", "adamw"],
)
def test_training_matches_plain_loop(settings, build_reference, digits):
    torch.manual_seed(0)
    model = build_model("small-cnn-silu", (1, 8, 8), 10)
    initial, expected = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = build_reference(expected)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(expected(digits.images[:64]), digits.labels[:64]).backward()
        optimizer.step()
    train_three_steps(model, digits, **settings)
    for actual, target, start in zip(model.parameters(), expected.parameters(), initial.parameters(), strict=True):
        assert (actual - target).norm() < 0.02 * (target - start).norm()


@pytest.mark.parametrize("shape", [(16, 72), (32, 9)])
def test_orthogonalization_keeps_singular_vectors_and_moves_singular_values_near_one(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    in_singular_basis = left.T @ orthogonalize_matrix(matrix, torch.float32) @ right.T
    torch.testing.assert_close(in_singular_basis, in_singular_basis.diagonal().diag(), atol=1e-4, rtol=0)
    assert (in_singular_basis.diagonal() - 1).abs().max() < 0.35


def test_muon_matches_torch_muon_on_flattened_filters():
    torch.manual_seed(0)
    filters = torch.randn(8, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    matrix = filters.flatten(1).clone()
    muon = Muon([filters], momentum=0.85, rate_ratio=2, dtype=torch.float32)
    muon.param_groups[0]["lr"] = torch.tensor(0.25)
    reference = torch.optim.Muon([matrix], lr=0.5, momentum=0.85, weight_decay=0, ns_steps=4)
    for _ in range(3):
        filters.grad = torch.randn_like(filters)
        matrix.mul_(8**0.5 / matrix.norm()).grad = filters.grad.flatten(1).clone()
        muon.step()
        reference.step()
    assert (filters.flatten(1) - matrix).norm() < 0.03 * matrix.norm()  # torch iterates in bfloat16.


def test_muon_has_no_host_sync_and_accepts_zero_gradients():
    for device in ("meta", "cpu"):
        filters = torch.ones(4, 1, 3, 3, device=device)
        filters.grad = torch.zeros_like(filters)
        Muon([filters], momentum=0.85, rate_ratio=1, dtype=torch.float32).step()
    assert filters.norm().item() == pytest.approx(2)


@pytest.mark.parametrize(("optimizer", "expected_lr"), [("adamw", 0.001), ("muon", 0.02)])
def test_optimizer_learns_with_its_own_defaults(optimizer, expected_lr):
    results = epsbench.run(defense="natural", attack="clean", epochs=3, set={"recipe.optimizer": optimizer})
    assert results.records[0].recipe["lr"] == expected_lr
    assert results.accuracy("clean") > 0.9


def test_explicit_setting_overrides_optimizer_default():
    assert Recipe().apply_settings({"optimizer": "adamw", "lr": "0.01"}).lr == 0.01
