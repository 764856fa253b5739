"""Micro-batch sizing, bucketing of batch sizes, and the retry after an out-of-memory error."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from epsbench.runtime.backends.base import DEFAULT_BUCKET_COUNT, LogitsFunction
from epsbench.runtime.reference import ReferenceModel

log = logging.getLogger(__name__)

# On a CPU, batches whose activations fit in the last-level cache run fastest.
_CPU_CACHE_BYTES = 2**24
# Larger CPU batches are multiples of this size. A kernel is cached for each size, and each new one pins freed memory.
_CPU_BATCH_MULTIPLE = 16
# Only tiny activations reach this batch size. They pin little memory, and a second call would add a sixth to the time.
_MAX_CPU_BATCH_SIZE = 512


@dataclass
class MicroBatcher:
    """Splits batches into micro-batches of at most `batch_size` images, which shrinks if memory runs out."""

    batch_size: int
    is_batch_dependent: bool

    def run_micro_batches(self, operation: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        """Apply `operation` to micro-batches of `tensors`, and concatenate each of its outputs.

        After an out-of-memory error, halve `batch_size` and start again.
        """
        while True:
            try:
                if len(sizes := self._compute_split_sizes(tensors[0])) <= 1:
                    return operation(*tensors)
                micro_batches = zip(*(tensor.split(sizes) for tensor in tensors), strict=True)
                return tuple(map(torch.cat, zip(*(operation(*batch) for batch in micro_batches), strict=True)))
            except torch.OutOfMemoryError:
                failed_size = min(self.batch_size, len(tensors[0]))
                if failed_size == 1:
                    raise
                self.batch_size = failed_size // 2
                log.info("out of memory at batch_size=%d; retrying with batch_size=%d", failed_size, self.batch_size)

    def add_bucketing(self, function: LogitsFunction, bucket_count: int = DEFAULT_BUCKET_COUNT) -> LogitsFunction:
        return lambda images: run_bucketed(function, images, self.batch_size, bucket_count)

    def _compute_split_sizes(self, images: Tensor) -> list[int]:
        full_batch_count, remainder = divmod(len(images), self.batch_size)
        should_align = not (images.is_cuda or self.is_batch_dependent or self.batch_size >= _MAX_CPU_BATCH_SIZE)
        unaligned_size = remainder % _CPU_BATCH_MULTIPLE if should_align else 0
        return [self.batch_size] * full_batch_count + [
            size for size in (remainder - unaligned_size, unaligned_size) if size
        ]


def run_bucketed(
    function: LogitsFunction, images: Tensor, batch_size: int, bucket_count: int = DEFAULT_BUCKET_COUNT
) -> Tensor:
    """Return `function(images)`, computed on a few padded buckets whose sizes are powers of two.

    cuDNN plans, CUDA graphs and compiled kernels are built once for each input size, so only the `bucket_count`
    largest sizes up to `batch_size` are used.
    """
    if not len(images):  # An empty batch has no image to pad with.
        blank_image = images.new_zeros(1, *images.shape[1:])
        return run_bucketed(function, torch.cat([images, blank_image]), batch_size, bucket_count)[:0]
    min_bucket_size = 1 << max(0, batch_size.bit_length() - bucket_count, len(images).bit_length() - 4)
    padded_size = -(-len(images) // min_bucket_size) * min_bucket_size
    bucket_sizes = [1 << bit for bit in reversed(range(padded_size.bit_length())) if padded_size >> bit & 1]
    if bucket_sizes == [len(images)]:
        return function(images)
    padded = torch.cat([images, images[:1].detach().expand(padded_size - len(images), -1, -1, -1)])
    return torch.cat([function(bucket) for bucket in padded.split(bucket_sizes)])[: len(images)]


def estimate_batch_size(reference: ReferenceModel, probe: Tensor) -> int:
    """Return a power-of-two micro-batch size, from the activation memory that `reference` saves per `probe` image."""
    saved_bytes: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            saved_bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        reference(probe.detach().requires_grad_())
    bytes_per_image = max(sum(saved_bytes.values()), probe.nbytes) / len(probe)
    if probe.is_cuda:
        # Only an eighth of the free memory is used, as a graph is kept for each power of two below the batch size.
        max_size = min(2048, torch.cuda.mem_get_info(probe.device)[0] / 8 / bytes_per_image)
    else:
        # Each call also reads all the weights, which is amortized only if the activations are at least as large.
        # The factor 2 accounts for BatchNorm folding, which halves the saved activations.
        weight_bytes = sum(weight.nbytes for weight in reference.parameters())
        max_size = min(_MAX_CPU_BATCH_SIZE, max(4, 2 * max(_CPU_CACHE_BYTES, weight_bytes) / bytes_per_image))
    return 1 << max(0, int(max_size).bit_length() - 1)
