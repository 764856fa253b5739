"""Counts the operations that would make a GPU wait for the host. It gives the same count on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}
_INDEXING_OPERATORS = {"index", "index_put", "index_put_"}


@dataclass
class SyncCount:
    value: int = 0


@contextmanager
def count_host_syncs() -> Iterator[SyncCount]:
    """Count reads of tensor values in Python, and operators whose output shape depends on values."""
    count = SyncCount()
    with _TransferCounter(count), _OperatorCounter(count):
        yield count


class _TransferCounter(TorchFunctionMode):
    """Counts conversions to lists and arrays, which dispatch no operator on a CPU."""

    def __init__(self, count: SyncCount) -> None:
        super().__init__()
        self._count = count

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count.value += func in (Tensor.tolist, Tensor.numpy, Tensor.__array__)
        return func(*args, **(kwargs or {}))


class _OperatorCounter(TorchDispatchMode):
    def __init__(self, count: SyncCount) -> None:
        super().__init__()
        self._count = count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        has_mask = name in _INDEXING_OPERATORS and any(
            each is not None and each.dtype == torch.bool for each in args[1]
        )
        self._count.value += has_mask or name in _SYNCHRONIZING_OPERATORS
        return func(*args, **(kwargs or {}))
