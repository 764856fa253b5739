"""Computes the parts of a model's fingerprint, a digest that changes whenever its function may have changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.user_code.source_hashing import compute_source_digest
from epsbench.core.user_code.value_hashing import compute_value_digest
from epsbench.models.loading.weights import compute_weights_digest
from epsbench.runtime.cost import CountingModel, PassCounter
from epsbench.runtime.reference import ReferenceModel


def describe_structure(model: nn.Module) -> list[Any]:
    """Return the source digest of the layer classes, and each layer's plain attributes and non-parameter tensors."""
    parts: list[Any] = [compute_source_digest({type(layer).__module__ for layer in model.modules()})]
    for name, layer in model.named_modules():
        attributes = {key: value for key, value in vars(layer).items() if key != "training"}
        plain_attributes = {key: repr(value) for key, value in attributes.items() if _is_plain_value(value)}
        tensor_digest = compute_weights_digest(attributes | dict(layer.named_buffers(recurse=False)))
        parts.append((name, type(layer).__name__, plain_attributes, tensor_digest))
    return parts


def compute_state_digest(model: nn.Module) -> str:
    """Hash the loaded code of `model` and all that it refers to, except the parameters, which have their own digest."""
    return compute_value_digest(model, excluded=model.parameters())


def compute_probe_outputs(model: ReferenceModel, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits and input gradients on `images` and on a fixed random image, computed on the CPU."""
    with fork_seeded_rng("behaviour"), _use_one_thread():
        probe = torch.cat([images, torch.rand(1, *images.shape[1:])])
        return CountingModel(model, PassCounter()).gradient(probe, lambda logits: logits[:, 0] - logits[:, 1])


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Run on one thread, because the thread count changes the order of summation and so an output's last bits."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain_value, value))
    return value is None or isinstance(value, int | float | str)
