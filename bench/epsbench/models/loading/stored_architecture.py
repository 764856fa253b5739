"""Writes and reads the architecture metadata in the weights files that epsbench trains."""

from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from epsbench.core.errors import InputError
from epsbench.core.records import Training
from epsbench.core.versioned_file import FrozenModel
from epsbench.models.loading.weights import compute_weights_digest

_METADATA_KEY = "epsbench"


class CustomArchitectureInfo(FrozenModel):
    """What is needed to rebuild a timm model or a user's network, and to verify the result."""

    model_config = FrozenModel.model_config | {"extra": "ignore"}

    shape: tuple[int, int, int]
    class_count: int
    probe_logits: list[list[float]]
    """The first logits of the trained model on fixed random images."""
    factory: str | None = None
    """The factory's FILE.py:NAME, relative to the home directory if it is inside it."""
    factory_file_sha256: str | None = None
    module_name: str | None = None
    """The name under which that file is imported, if it belongs to a package."""


class StoredArchitecture(FrozenModel):
    model_config = FrozenModel.model_config | {"extra": "ignore"}

    arch: str
    image_size: int | None = None
    wrapped_by: str | None = None
    """The defense whose `wrap` was applied to these weights in the run that trained them."""
    custom: CustomArchitectureInfo | None = None
    """None for a built-in architecture."""


def serialize_weights(weights: dict[str, Tensor], stored: StoredArchitecture) -> bytes:
    """Return the contents of a safetensors file of `weights`, with `stored` in its metadata."""
    return safetensors.torch.save(weights, {_METADATA_KEY: stored.model_dump_json(exclude_defaults=True)})


def read_stored_architecture(path: Path) -> StoredArchitecture | None:
    """Return the architecture stored for the weights at `path`, or None if epsbench did not write them.

    Weights of format 1 have no metadata. Their architecture comes from the training record in the same directory.
    """
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except SafetensorError:
        return None
    if _METADATA_KEY in metadata:
        return StoredArchitecture.model_validate_json(metadata[_METADATA_KEY])
    try:
        record = Training.load(path.with_name("training.json"))
    except InputError:  # The file is missing or is not a training record.
        return None
    is_matching_record = record.model.weights_sha256 == compute_weights_digest(safetensors.torch.load_file(path))
    return StoredArchitecture(arch=record.recipe["arch"]) if is_matching_record else None
