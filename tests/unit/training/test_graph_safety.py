"""Every defense's training step can be captured in a CUDA graph."""

import pytest
import torch

from epsbench import Setup, Threat
from epsbench.core.recipe import Recipe
from epsbench.core.registry import Plugins
from epsbench.models.architectures import build_model
from epsbench.training.step import TrainStep

DEFENSE_VARIANTS = [(name, {}) for name in Plugins().defenses.list_names()] + [
    ("pgd", {"awp": 0.01, "weight_averaging": 0.9, "label_smoothing": 0.1, "gce": 1, "batchnorm": "train"}),
    ("armor-udr-pgd", {"duals": "exact", "divergence": "kl"}),
    ("armor-trades", {"duals": "exact"}),
    ("armor-mart", {"cost": "power", "divergence": "renyi"}),
]


@pytest.mark.parametrize(
    ("name", "settings", "augmentation"),
    [*((*variant, "") for variant in DEFENSE_VARIANTS), ("mart", {}, "idbh,cutout,cutmix,mixup")],
    ids=str,
)
def test_train_step_has_no_host_sync(name, settings, augmentation):
    """Meta tensors have no values, so any host synchronization raises."""
    defense_class, device = Plugins().defenses[name], torch.device("meta")
    if "steps" in defense_class.model_fields:
        settings = settings | {"steps": 1}
    setup = Setup(Threat(eps=0.1), 8, (3, 8, 8), 10, 8, 1)
    model = build_model("small-cnn", setup.shape, 10)
    train_step = TrainStep(
        model, defense_class.parse(settings), Recipe(crop=1, clip_grad=5, augmentation=augmentation), setup, device
    )
    indices = torch.empty(8, dtype=torch.long, device=device)
    train_step(torch.empty(8, *setup.shape, dtype=torch.uint8, device=device), indices, indices)
    assert train_step.objective.graph_safe
    assert train_step.metric_totals["loss"].is_meta
