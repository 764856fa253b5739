"""Describes a model that epsbench trained, and loads it again from its weights file alone."""

import os
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from epsbench.core.errors import InputError
from epsbench.core.files import compute_file_digest
from epsbench.core.recipe import Recipe
from epsbench.core.seeding import fork_seeded_rng
from epsbench.models.architectures import build_model
from epsbench.models.architectures.preprocessing import Shape
from epsbench.models.loading import trainable
from epsbench.models.loading.spec import ModelSpec
from epsbench.models.loading.stored_architecture import (
    CustomArchitectureInfo,
    StoredArchitecture,
    read_stored_architecture,
)
from epsbench.models.loading.weights import Weights, format_names

# The size of the images affects only the linear layer, and which of its two forms `small-cnn` has.
_IMAGE_SIDES = 32, 8
_PROBE_LOGIT_COUNT = 16
_PROBE_TOLERANCE = 1e-3


def load_model(path: str | os.PathLike[str], arch: str | trainable.Factory | None = None) -> nn.Module:
    """Return the model in the `weights.safetensors` at `path`, on the CPU and in eval mode.

    It takes images in [0, 1], since its normalization and any resizing are inside it. A factory's file is imported only
    if it is unchanged and at its original path. Otherwise pass the factory or its reference as `arch`. Raise
    InputError if epsbench did not write the file, or if the rebuilt network computes another function.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path} is not a file; pass the path of a training's weights.safetensors")
    stored = read_stored_architecture(path)
    if stored is None:
        raise InputError(f"{path} does not name its architecture: it is corrupt, or epsbench did not train it")
    if stored.wrapped_by:
        warnings.warn(f"{path} is loaded without the wrapper of {stored.wrapped_by}", stacklevel=2)
    weights = safetensors.torch.load_file(path)
    if stored.custom:
        arch = trainable.register_factory(arch) if callable(arch) else arch
        return restore_custom_model(arch or _find_architecture(path, stored, stored.custom), stored, weights, path)
    if arch not in (None, stored.arch):
        raise InputError(f"{path} contains weights of the built-in {stored.arch}; omit arch")
    for image_side in _IMAGE_SIDES:
        model = _build_empty_model(stored, weights, image_side)
        if not (differences := _list_differences(model, weights)):
            model.to_empty(device="cpu").load_state_dict(weights)
            return model.eval()
    raise InputError(f"{path} does not match {stored.arch} in {format_names(differences)}")


def restore_custom_model(arch: str, stored: StoredArchitecture, weights: Weights, path: Path) -> nn.Module:
    """Build `arch` with `weights`, which come from `path`, and check that it computes the function that was trained."""
    info = stored.custom
    assert info is not None
    with fork_seeded_rng("load"):
        model = trainable.build_architecture(arch, info.shape, info.class_count, stored.image_size)
    if differences := _list_differences(model, weights):
        raise InputError(f"{path} does not match {arch} in {format_names(differences)}")
    model.load_state_dict(weights)
    expected, actual = torch.tensor(info.probe_logits), _compute_probe_logits(arch, model, info.shape)
    # The outputs of a stochastic model depend on torch's generator, which may change between releases.
    is_deterministic = actual.equal(_compute_probe_logits(arch, model, info.shape, seed=1))
    if is_deterministic and (expected - actual).norm() > _PROBE_TOLERANCE * (1 + expected.norm()):
        raise InputError(
            f"{arch} has the tensors of {path}, but computes another function than the one that was trained"
        )
    return model


def describe_trained_model(
    model: nn.Module, recipe: Recipe, shape: Shape, class_count: int, wrapped_by: str | None
) -> StoredArchitecture:
    """Return the metadata from which `load_model` rebuilds `model`, which is on the CPU."""
    arch, custom = recipe.arch, None
    if trainable.is_custom_architecture(arch):
        probe_logits = _compute_probe_logits(arch, model, shape).tolist()
        custom = CustomArchitectureInfo(
            shape=shape, class_count=class_count, probe_logits=probe_logits, **_describe_factory(arch)
        )
        arch = get_portable_architecture(arch)
    return StoredArchitecture(arch=arch, image_size=recipe.image_size, wrapped_by=wrapped_by, custom=custom)


def get_portable_architecture(arch: str) -> str:
    """Return `arch` without the directory of a factory's file."""
    return Path(arch).name if ModelSpec(source=arch).factory.file_path else arch


def _compute_probe_logits(arch: str, model: nn.Module, shape: Shape, seed: int = 0) -> torch.Tensor:
    with fork_seeded_rng("probe", seed), trainable.use_architecture_scope(arch):
        return trainable.run_probe(model, shape)[:, :_PROBE_LOGIT_COUNT].nan_to_num(0, 0, 0)


def _describe_factory(arch: str) -> dict[str, str | None]:
    """Return the fields of `CustomArchitectureInfo` that locate the factory of `arch`, if a file defines it."""
    spec, module_name = ModelSpec(source=arch), None
    path, name = spec.factory.file_path, spec.factory.name
    if factory := trainable.get_live_factory(arch):
        module_name, name = getattr(factory, "__module__", None), getattr(factory, "__qualname__", "<instance>")
        if module_name == "__main__" or "<" in name:  # Importing a script would run it again.
            return {}
    elif path is None:
        module_name = spec.factory.location
    file_name = path or getattr(sys.modules.get(module_name or ""), "__file__", None)
    if spec.zoo or not file_name:
        return {}
    path, home = Path(file_name).expanduser().resolve(), Path.home().resolve()
    stored_path = "~" / path.relative_to(home) if path.is_relative_to(home) else path
    is_in_package = bool(module_name and sys.modules[module_name].__package__)
    return {
        "factory": f"{stored_path.as_posix()}:{name}",
        "factory_file_sha256": compute_file_digest(path),
        "module_name": module_name if is_in_package else None,
    }


def _find_architecture(path: Path, stored: StoredArchitecture, info: CustomArchitectureInfo) -> str:
    """Return the `arch` of the weights at `path`. Their metadata alone never selects the code that is imported."""
    if trainable.is_registered_timm_name(stored.arch) or trainable.get_live_factory(stored.arch):
        return stored.arch
    location, _, name = (info.factory or "").rpartition(":")
    file_path = Path(location).expanduser()
    is_canonical = location.startswith("~/") or file_path == file_path.resolve()
    if not (is_canonical and file_path.is_file() and compute_file_digest(file_path) == info.factory_file_sha256):
        reason = f"{location} has changed or is absent" if location else "this process does not have its definition"
        raise InputError(f"{path} contains weights of {stored.arch}, but {reason}; pass the factory as arch=")
    return f"{info.module_name}:{name}" if _is_module_of_file(info.module_name, file_path) else f"{file_path}:{name}"


def _is_module_of_file(module_name: str | None, path: Path) -> bool:
    """Return whether `path` lies in the top-level package of `module_name`, without importing that package."""
    package = find_spec(module_name.partition(".")[0]) if module_name else None
    directories = package.submodule_search_locations or () if package else ()
    return any(path.is_relative_to(Path(directory).resolve()) for directory in directories)


def _list_differences(model: nn.Module, weights: Weights) -> set[str]:
    """Return the names of the tensors that are not in both `model` and `weights` with the same shape."""
    expected, actual = (
        {(name, tensor.shape) for name, tensor in each.items()} for each in (model.state_dict(), weights)
    )
    return {name for name, _ in expected ^ actual}


def _build_empty_model(stored: StoredArchitecture, weights: Weights, image_side: int) -> nn.Module:
    """Build the architecture on the meta device, with the channel count and the linear layer of `weights`."""
    channel_count = weights["mean"].numel() if "mean" in weights else 1
    with torch.device("meta"):
        model = build_model(stored.arch, (channel_count, image_side, image_side), 2, stored.image_size)
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear) and (weight := weights.get(f"{name}.weight")) is not None:
                model.set_submodule(name, nn.Linear(weight.shape[-1], len(weight)))
    return model
