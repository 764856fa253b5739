"""Scoped changes to torch's global backend settings."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import backends


@contextmanager
def use_ieee_float32() -> Iterator[None]:
    """Disable TF32 and bfloat16 in float32 matrix products, convolutions and RNNs, on CUDA and on the CPU."""
    cudnn: Any = backends.cudnn
    mkldnn: Any = backends.mkldnn
    # Each level inherits from those before it unless the user has set it, so only the levels that differ are changed.
    levels: list[Any] = [
        backends,
        cudnn,
        backends.cuda.matmul,
        cudnn.conv,
        cudnn.rnn,
        mkldnn.matmul,
        mkldnn.conv,
        mkldnn.rnn,
    ]
    previous_precisions = []
    for level in levels:
        if level.fp32_precision != "ieee":
            previous_precisions.append((level, level.fp32_precision))
            level.fp32_precision = "ieee"
    try:
        yield
    finally:
        for level, precision in reversed(previous_precisions):
            level.fp32_precision = precision


def use_cudnn_benchmark() -> AbstractContextManager[None]:
    """Enable cuDNN's benchmark mode, unless the user has requested deterministic algorithms."""
    cudnn = backends.cudnn
    return _use_cudnn_modes(cudnn.benchmark or not cudnn.deterministic, cudnn.deterministic)


def use_deterministic_cudnn() -> AbstractContextManager[None]:
    return _use_cudnn_modes(is_benchmark=False, is_deterministic=True)


@contextmanager
def _use_cudnn_modes(is_benchmark: bool, is_deterministic: bool) -> Iterator[None]:
    previous_modes = backends.cudnn.benchmark, backends.cudnn.deterministic
    backends.cudnn.benchmark, backends.cudnn.deterministic = is_benchmark, is_deterministic
    try:
        yield
    finally:
        backends.cudnn.benchmark, backends.cudnn.deterministic = previous_modes
