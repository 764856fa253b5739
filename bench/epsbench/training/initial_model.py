"""Builds the model with which a training starts: its architecture, initial weights and input normalization."""

import logging
import math
from pathlib import Path

import torch
from torch import nn

from epsbench.core.errors import InputError
from epsbench.core.files import compute_digest
from epsbench.core.recipe import PRETRAINED, Recipe
from epsbench.core.seeding import fork_seeded_rng
from epsbench.data.split import Split
from epsbench.models.architectures.preprocessing import Normalized, Shape, get_network_shape
from epsbench.models.inspection.normalization import Normalization
from epsbench.models.loading import construction, trainable
from epsbench.models.loading.checkpoint import Checkpoint
from epsbench.models.loading.fingerprints import describe_structure
from epsbench.models.loading.stored_architecture import read_stored_architecture
from epsbench.models.loading.timm_zoo import get_timm_config
from epsbench.models.loading.weights import assign_weights, compute_weights_digest

log = logging.getLogger(__name__)

_MAX_NORMALIZATION_VALUE_COUNT = 2**21


def build_initial_model(recipe: Recipe, shape: Shape, class_count: int) -> Normalized:
    """Return the model of `recipe` for images of `shape`, before `fit_normalization`."""
    is_pretrained = recipe.initial_weights == PRETRAINED
    model = trainable.build_architecture(recipe.arch, shape, class_count, recipe.image_size, is_pretrained)
    normalization = None
    if recipe.initial_weights and not is_pretrained:
        normalization = _load_initial_weights(model.network, recipe, shape, class_count)
    if recipe.initial_weights and recipe.arch.startswith("timm:"):
        normalization = normalization or _get_timm_normalization(recipe.arch, shape[0])
    if recipe.mean and recipe.std:
        if not {len(recipe.mean), len(recipe.std)} <= {1, shape[0]}:
            raise InputError(f"mean={recipe.mean} and std={recipe.std} must each have one value, or {shape[0]}")
        normalization = Normalization(recipe.mean, recipe.std)
    if normalization:
        model.mean.copy_(torch.tensor(normalization.mean).view(1, -1, 1, 1))
        model.std.copy_(torch.tensor(normalization.std).view(1, -1, 1, 1))
    return model


def fit_normalization(model: Normalized, data: Split) -> None:
    """Set `model.mean` and `model.std` to the per-channel statistics of evenly spaced images of `data`."""
    image_count = min(len(data), max(1, _MAX_NORMALIZATION_VALUE_COUNT // math.prod(data.images.shape)))
    images = data.select_rows(torch.arange(image_count) * len(data) // image_count).load_batch().images.double()
    # Rounding keeps the weights independent of the order of summation.
    model.mean.copy_(images.mean(dim=(0, 2, 3), keepdim=True).round(decimals=3))
    model.std.copy_(images.std(dim=(0, 2, 3), keepdim=True).round(decimals=3).clamp_min(1e-2))


def compute_initial_model_digest(recipe: Recipe, shape: Shape, class_count: int) -> str:
    """Hash a custom architecture's code, structure and loaded weights. A built-in architecture gives ""."""
    if not (trainable.is_custom_architecture(recipe.arch) or recipe.initial_weights):
        return ""
    states = []
    for seed in range(2):
        with fork_seeded_rng("digest", seed):
            model = build_initial_model(recipe, shape, class_count)
        states.append(model.state_dict())
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"{recipe.arch} has no parameter that requires grad, so it cannot be trained")
    # Random tensors are excluded, since their values may differ between machines and releases of torch.
    loaded_weights = {name: tensor for name, tensor in states[0].items() if tensor.equal(states[1][name])}
    code_digest = ""
    with fork_seeded_rng("digest"), trainable.use_architecture_scope(recipe.arch):
        if trainable.is_custom_architecture(recipe.arch):
            network_shape = get_network_shape(shape, recipe.image_size)
            code_digest = trainable.build_custom_network(recipe.arch, network_shape, class_count).code_digest
        structure = [entry[:3] if isinstance(entry, tuple) else entry for entry in describe_structure(model)]
    shapes = {name: tuple(tensor.shape) for name, tensor in states[0].items()}
    frozen_names = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    return compute_digest(code_digest, structure, shapes, frozen_names, compute_weights_digest(loaded_weights))


def _load_initial_weights(network: nn.Module, recipe: Recipe, shape: Shape, class_count: int) -> Normalization | None:
    """Load `recipe.initial_weights`, except a head for other classes. Return the normalization that it stores."""
    path = Path(str(recipe.initial_weights)).expanduser()
    checkpoint, state = Checkpoint(path), network.state_dict()
    if trainable.is_custom_architecture(recipe.arch):
        selection = checkpoint.select_weights(state, recipe.weights_key, shape[0])
    else:
        stored = read_stored_architecture(path)
        if stored and stored.arch != recipe.arch:
            raise InputError(f"{path} contains weights of {stored.arch}, not of {recipe.arch}; pass that --arch")
        network_shape = get_network_shape(shape, recipe.image_size)
        layout = construction.find_layout(recipe.arch, checkpoint, network_shape)
        if not layout.is_standard:
            raise InputError(f"{path} contains a variant of {recipe.arch}; pass its code as --arch file.py:factory")
        selection = construction.select_variant_weights(layout, checkpoint, recipe.weights_key, network_shape)
    head_names = [
        name
        for name, tensor in selection.weights.items()
        if tensor.shape != state[name].shape and state[name].shape == (class_count, *tensor.shape[1:])
    ]
    if len({name.rpartition(".")[0] for name in head_names}) == 1:
        log.info("%s has other classes, so %s start from random values", path, " and ".join(head_names))
    else:
        head_names = []
    assign_weights(network, {name: each for name, each in selection.weights.items() if name not in head_names}, path)
    return selection.normalization


def _get_timm_normalization(arch: str, channel_count: int) -> Normalization:
    """Return the published normalization, averaged over its channels if the images have another channel count."""
    config = get_timm_config(arch.removeprefix("timm:"))
    mean, std = (
        tuple(values) if len(values) == channel_count else (sum(values) / len(values),)
        for values in (config["mean"], config["std"])
    )
    return Normalization(mean, std)
