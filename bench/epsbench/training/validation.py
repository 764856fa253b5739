"""Robust accuracy on held-out training images. Epoch selection never uses test data."""

import copy

import torch
from torch import nn

from epsbench.core.attack import Attack, Clean
from epsbench.core.manifests import get_attack_manifest
from epsbench.core.recipe import Recipe
from epsbench.core.records import Epoch
from epsbench.core.registry import Plugins
from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.threats import Threat
from epsbench.data.split import Split
from epsbench.evaluation.evaluator import attack_and_score, list_shard_ranges
from epsbench.runtime.optimized import optimize_model


def get_selection_attack() -> Attack:
    """Return the attack whose validation accuracy selects the epoch."""
    return Plugins().get_attack(get_attack_manifest().selection_attack)


def split_validation(data: Split, recipe: Recipe) -> tuple[Split, Split]:
    """Split `data` into a training set and a validation set. The split is the same for every seed."""
    indices = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[: recipe.train_images]
    validation_count = min(recipe.validation, len(indices) // 10)
    return data.select_rows(indices[validation_count:].sort().values), data.select_rows(indices[:validation_count])


def run_robust_validation(
    model: nn.Module, data: Split, threat: Threat | None, device: torch.device
) -> tuple[float, float | None]:
    """Return the clean accuracy on `data`, and the accuracy under the selection attack (None if `threat` is None)."""
    attacks: list[Attack] = [Clean()]
    if threat:
        attacks.append(get_selection_attack())
    probe, pass_count = data.get_range(0, 4).load_batch(device).images, len(data) * attacks[-1].passes()
    target = optimize_model(copy.deepcopy(model), probe, pass_count=pass_count)
    correct_counts = [0] * len(attacks)
    for start, stop in list_shard_ranges(attacks[-1], len(data), data.images.shape, device):
        batch = data.get_range(start, stop).load_batch(device)
        for attack_index, attack in enumerate(attacks):
            with fork_seeded_rng("validation", start):
                outcome, _ = attack_and_score(attack, target, batch, threat or Threat.parse({"eps": 0}))
            correct_counts[attack_index] += sum(outcome.withstood)
    robust_accuracy = correct_counts[1] / len(data) if threat else None
    return correct_counts[0] / len(data), robust_accuracy


def detect_catastrophic_overfitting(history: list[Epoch], kept_epoch: int) -> list[str]:
    """Return one flag if an epoch of `history` shows catastrophic overfitting, and otherwise an empty list.

    The criterion is that robust validation accuracy falls below a third of an earlier peak of at least 15%, while
    clean accuracy is at most 5 points below its value at that peak.
    """
    peak_robust = clean_at_peak = 0.0
    for epoch_number, epoch in enumerate(history, 1):
        if epoch.robust is None or epoch.clean is None:
            return []
        if peak_robust >= 0.15 and epoch.robust < peak_robust / 3 and epoch.clean >= clean_at_peak - 0.05:
            return [
                f"catastrophic overfitting: robust validation accuracy fell from {peak_robust:.0%} to "
                f"{epoch.robust:.0%} in epoch {epoch_number}; epoch {kept_epoch} was kept"
            ]
        peak_robust, clean_at_peak = max((peak_robust, clean_at_peak), (epoch.robust, epoch.clean))
    return []
