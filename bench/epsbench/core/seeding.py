"""Seeds random number generators from labels, so that draws do not depend on the job order or on the worker."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from epsbench.core.files import compute_digest


@contextmanager
def fork_seeded_rng(*parts: Any) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch from the digest of `parts`. Restore them on exit."""
    seed = int(compute_digest(*parts)[:8], 16)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else range(0)
    with torch.random.fork_rng(devices=devices), _preserve_queued_cuda_seed():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def _preserve_queued_cuda_seed() -> Iterator[None]:
    """Restore the caller's queued CUDA seed, which `torch.manual_seed` replaces while CUDA is not initialized."""
    tracker = vars(torch.cuda._lazy_seed_tracker)
    saved_tracker = dict(tracker)
    try:
        yield
    finally:
        tracker.update(saved_tracker)
