"""Operations on a state dict: loading it into a model, hashing it and formatting its tensor names."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from epsbench.core.errors import InputError
from epsbench.core.user_code.value_hashing import get_tensor_bytes

type Weights = dict[str, Tensor]


class WeightsMismatchError(InputError):
    """The checkpoint holds the weights of another architecture."""


def assign_weights(model: nn.Module, weights: Weights, path: Path) -> None:
    """Load `weights`, which come from `path`, into `model`. Raise InputError for a wrong shape or a NaN."""
    state_dict = model.state_dict()
    for name, tensor in weights.items():
        if not nn.parameter.is_lazy(state_dict[name]) and tensor.shape != state_dict[name].shape:
            raise WeightsMismatchError(
                f"{path} does not match the model: {name} has shape {tuple(tensor.shape)}, "
                f"not {tuple(state_dict[name].shape)}"
            )
        if tensor.isnan().any():
            raise InputError(f"{path} contains NaN in {name}")
    model.load_state_dict(weights, strict=False)


def compute_weights_digest(weights: Mapping[str, Any]) -> str:
    """Hash the names, dtypes, shapes and values of the tensors in `weights`, whatever their device and layout."""
    digest = hashlib.sha256()
    for name, value in sorted(weights.items()):
        # A quantized layer stores its weight and bias in a tuple.
        for tensor in value if isinstance(value, tuple) and name.endswith("_packed_params") else [value]:
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
                digest.update(get_tensor_bytes(tensor))
    return digest.hexdigest()


def format_names(names: Collection[str]) -> str:
    text = ", ".join(sorted(names)[:4])
    return f"{text} and {len(names) - 4} more" if len(names) > 4 else text
