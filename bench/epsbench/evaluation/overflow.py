"""Repeats an attack in float32 if float16 overflowed, which costs one host synchronization per shard."""

import logging
import random
from collections.abc import Callable

import numpy as np
import torch

from epsbench.runtime.optimized import OptimizedModel

log = logging.getLogger(__name__)


def run_with_float32_retry[T](
    operation: Callable[[OptimizedModel], T], model: OptimizedModel, device: torch.device, description: str
) -> T:
    """Return `operation(model)`. After an overflow, return `operation(model.float32)` with the same random draws."""
    if not model.can_overflow:
        return operation(model)
    overflow_flag, restore_rng_state = model.state.overflow_flag, _save_rng_state(device)
    overflow_flag.clear()
    try:
        result = operation(model)
    except Exception:
        if not overflow_flag.is_set():  # Otherwise the non-finite values may have caused the exception.
            raise
    else:
        if not overflow_flag.is_set():
            return result
    log.warning("float16 produced non-finite values, so %s is repeated in float32", description)
    restore_rng_state()
    return operation(model.float32)


def _save_rng_state(device: torch.device) -> Callable[[], None]:
    """Return the function that restores the current state of the global generators."""
    python_state, numpy_state, cpu_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore_rng_state() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(cpu_state)
        if cuda_state is not None:
            torch.cuda.set_rng_state(cuda_state, device)

    return restore_rng_state
