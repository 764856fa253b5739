"""Data parallelism in which only the model's passes are split between processes.

Every process holds the whole batch and the whole objective, and makes the same random draws. A call of the model runs
on the process's own rows, and gathers the outputs of all. So a loss that couples a batch's examples, and any state of
an objective, is computed as in one process, and a plugin needs no code for it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from epsbench.core.errors import JobError

type TensorFunction = Callable[[Tensor], tuple[Tensor, ...]]

_MIN_SHARD_SIZE = 2  # BatchNorm needs two images.


class SingleProcess:
    """The operations between a training's processes, for a training that has one."""

    is_primary = True
    """Whether this process validates, saves and reports."""

    def run_sharded(self, function: TensorFunction, rows: Tensor) -> tuple[Tensor, ...]:
        """Return `function(rows)`, for a `function` whose outputs have one row for each of its input's."""
        return function(rows)

    def wrap_loss(self, model: nn.Module, may_skip_parameters: bool) -> Callable[[Callable[[], Tensor]], Tensor]:
        """Return a caller of loss functions, whose result's backward pass gives `model` the whole batch's gradient."""
        return lambda compute_loss: compute_loss()

    def sum_in_place(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over the processes."""

    def run_on_primary[T](self, operation: Callable[[], T]) -> T:
        """Run `operation` in the primary process alone, and return its result in every process."""
        return operation()

    def check_agreement(self, value: float, description: str) -> None:
        """Raise JobError unless every process has the same `value`."""


class ProcessGroup(SingleProcess):
    """Those operations, over torch's default process group."""

    def __init__(self) -> None:
        self.is_primary = dist.get_rank() == 0

    def run_sharded(self, function: TensorFunction, rows: Tensor) -> tuple[Tensor, ...]:
        row_count, world_size = len(rows), dist.get_world_size()
        padded_count = world_size * max(_MIN_SHARD_SIZE, -(-row_count // world_size))
        if padded_count != row_count:  # Repeated rows make the shards equal, and their outputs are dropped.
            rows = rows[torch.arange(padded_count, device=rows.device) % row_count]
        return tuple(_Gather.apply(output)[:row_count] for output in function(_Scatter.apply(rows)))

    def wrap_loss(self, model: nn.Module, may_skip_parameters: bool) -> Callable[[Callable[[], Tensor]], Tensor]:
        # A loss may call the model several times, and DistributedDataParallel expects one call per backward pass.
        parallel = DistributedDataParallel(_LossCaller(model), find_unused_parameters=may_skip_parameters)
        parallel.register_comm_hook(None, _sum_bucket)
        return parallel

    def sum_in_place(self, tensor: Tensor) -> None:
        total = tensor.contiguous()
        dist.all_reduce(total)
        tensor.copy_(total)

    def run_on_primary[T](self, operation: Callable[[], T]) -> T:
        results: list[Any] = [operation() if self.is_primary else None]
        dist.broadcast_object_list(results)
        return results[0]

    def check_agreement(self, value: float, description: str) -> None:
        expected = self.run_on_primary(lambda: value)
        if abs(value - expected) > 1e-3 * max(1, abs(expected)):
            raise JobError(
                f"{description} is {value:g} in rank {dist.get_rank()}, but {expected:g} in rank 0. With --world-size, "
                "a plugin must draw its random numbers from the global generators"
            )


def get_processes(world_size: int) -> SingleProcess:
    return ProcessGroup() if world_size > 1 else SingleProcess()


class _LossCaller(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


def _sum_bucket(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Sum the gradients, where the default is their mean: the loss is already a mean over the whole batch."""
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda future: future.value()[0])


class _Scatter(torch.autograd.Function):
    """Selects this process's rows of a tensor that all processes hold. It is the adjoint of `_Gather`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return rows.chunk(dist.get_world_size())[dist.get_rank()].clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Tensor:
        return _Gather.apply(*grad_outputs)


class _Gather(torch.autograd.Function):
    """Concatenates the rows of all processes."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        rows = shard.new_empty(dist.get_world_size() * len(shard), *shard.shape[1:])
        dist.all_gather(list(rows.split(len(shard))), shard.contiguous())
        return rows

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Tensor:
        return _Scatter.apply(*grad_outputs)
