"""Builds the model of any `recipe.arch`: a built-in name, timm:NAME, a factory's reference, or a live factory."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from epsbench.core.errors import InputError, format_exception
from epsbench.core.user_code.imports import use_import_scope
from epsbench.core.user_code.value_hashing import compute_value_digest
from epsbench.models.architectures import Normalized, build_model
from epsbench.models.architectures.preprocessing import Shape, add_preprocessing, get_network_shape
from epsbench.models.loading import construction
from epsbench.models.loading.spec import ModelSpec
from epsbench.models.loading.timm_zoo import build_timm_model

type Factory = Callable[..., Any]

_PROBE_IMAGE_COUNT = 2
_live_factories: dict[str, Factory] = {}


def is_custom_architecture(arch: str) -> bool:
    return ":" in arch


def is_registered_timm_name(arch: str) -> bool:
    """Return whether `arch` names a timm model that is built without reading a file or a hub."""
    return arch.startswith("timm:") and arch.count(":") == 1


def register_factory(factory: Factory) -> str:
    """Return a value of `recipe.arch` that names `factory` in this process, and changes with its code and data."""
    arch = (
        f"live:{getattr(factory, '__name__', type(factory).__name__).strip('<>')}_{compute_value_digest(factory)[:12]}"
    )
    _live_factories[arch] = factory
    return arch


def get_live_factory(arch: str) -> Factory | None:
    return _live_factories.get(arch)


@contextmanager
def use_architecture_scope(arch: str) -> Iterator[None]:
    """Resolve imports against the directory of the factory that `arch` names, if it names one."""
    is_reference = is_custom_architecture(arch) and not get_live_factory(arch)
    directory: Path | None = construction.get_import_directory(ModelSpec(source=arch)) if is_reference else None
    with use_import_scope(directory), redirect_stdout(sys.stderr):
        yield


def build_architecture(
    arch: str, shape: Shape, class_count: int, image_size: int | None, is_pretrained: bool = False
) -> Normalized:
    """Build `arch` in the form that epsbench trains and stores, with mean 0 and std 1."""
    if not is_custom_architecture(arch):
        return build_model(arch, shape, class_count, image_size)
    with use_architecture_scope(arch):
        network = build_custom_network(arch, get_network_shape(shape, image_size), class_count, is_pretrained)
        if network.captured_modules:
            raise InputError(f"{arch} calls modules that are not its submodules, so their weights cannot be trained")
        model = add_preprocessing(network.module.cpu().float(), [0.0] * shape[0], [1.0] * shape[0], image_size)
        _check_outputs(arch, model, shape, class_count)
    return model


def build_custom_network(
    arch: str, shape: Shape, class_count: int, is_pretrained: bool = False
) -> construction.Network:
    """Build the network of a custom `arch`, without preprocessing. The caller enters its scope."""
    spec = ModelSpec(source=arch)
    if factory := get_live_factory(arch):
        return construction.build_from_factory(factory, arch, class_count)
    if spec.zoo == "timm":
        options = {"num_classes": class_count, "in_chans": shape[0]}
        return construction.Network(build_timm_model(spec.zoo_name, is_pretrained, **options))
    if spec.zoo or not spec.factory.is_valid or spec.factory.location == "live":
        raise InputError(f"arch={arch} must be a built-in name, timm:NAME, file.py:factory or package.module:factory")
    return construction.build_from_source(spec, class_count)


def run_probe(model: nn.Module, shape: Shape) -> Any:
    """Return the output of `model`, which is on the CPU, on fixed random images. It is left in eval mode."""
    images = torch.rand(_PROBE_IMAGE_COUNT, *shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model.eval()(images)


def _check_outputs(arch: str, model: nn.Module, shape: Shape, class_count: int) -> None:
    """Raise InputError unless `model` returns one logit per class. The call also initializes lazy layers."""
    try:
        logits = run_probe(model, shape)
    except Exception as error:
        raise InputError(
            f"{arch} fails on {'×'.join(map(str, shape))} images with {format_exception(error)}. "
            "If it needs another size, pass --image-size"
        ) from error
    if not isinstance(logits, Tensor):
        raise InputError(f"{arch} must return a tensor of logits to be trained, not a {type(logits).__name__}")
    if logits.shape != (_PROBE_IMAGE_COUNT, class_count):
        raise InputError(
            f"{arch} returns shape {tuple(logits.shape)} for {_PROBE_IMAGE_COUNT} images, but the data has "
            f"{class_count} classes; give the factory a parameter num_classes"
        )
    if (logits >= 0).all() and torch.allclose(logits.sum(dim=1), logits.new_ones(()), atol=1e-5):
        raise InputError(f"{arch} returns probabilities; remove its final softmax, since the losses take logits")
