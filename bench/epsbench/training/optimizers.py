"""Builds the optimizers of a recipe, and assigns each parameter to one of them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from epsbench.core.recipe import Recipe
from epsbench.models.loading.trainable import is_custom_architecture
from epsbench.training.muon import Muon

_ADAM_SECOND_MOMENT_DECAY = 0.999


def build_optimizers(
    model: nn.Module, objective: nn.Module, recipe: Recipe, dtype: torch.dtype
) -> dict[str, Optimizer]:
    """Return the optimizers by their keys in a checkpoint. The caller sets each group's `lr` before every step.

    `dtype` is the precision of the model's matrix products.
    """
    filters = _list_muon_weights(model) if recipe.optimizer == "muon" else {}
    decayed: list[Tensor] = []
    undecayed: list[Tensor] = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    for parameter in model.parameters():
        if parameter in filters:
            continue
        if recipe.decay_norms or parameter.ndim > 1:
            decayed.append(parameter)
        else:
            undecayed.append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed, "weight_decay": recipe.weight_decay}]
    if undecayed:
        groups.append({"params": undecayed, "weight_decay": 0.0})

    device = next(model.parameters()).device
    is_fused = device.type != "meta"
    if recipe.optimizer == "adamw":
        betas = recipe.momentum, _ADAM_SECOND_MOMENT_DECAY
        return {"optimiser": AdamW(groups, lr=0.0, betas=betas, fused=is_fused, capturable=device.type == "cuda")}
    uses_nesterov = recipe.nesterov and recipe.momentum > 0
    sgd = SGD(groups, lr=0.0, momentum=recipe.momentum, nesterov=uses_nesterov, fused=is_fused)
    if not filters:
        return {"optimiser": sgd}
    fixes_norms = not (recipe.initial_weights or is_custom_architecture(recipe.arch))
    muon = Muon(list(filters), recipe.momentum, recipe.muon_lr / recipe.lr, dtype, fixes_norms)
    return {"optimiser": sgd, "muon": muon}


def _list_muon_weights(model: nn.Module) -> dict[Tensor, None]:
    """Return the weights of the convolutions and linear layers as an ordered set, except the last: the head."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)][:-1]
    return dict.fromkeys(layer.weight for layer in layers if isinstance(layer.weight, nn.Parameter))
