"""Decides how `bench run` uses the CPU's cores for tiny models, on which processes scale and intra-op threads do not.

A second thread gains nothing on such a model, and stalls every operation while another process occupies its core.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from epsbench.config.run_config import RunConfig
from epsbench.core.seeding import fork_seeded_rng
from epsbench.core.user_code.locations import is_built_in
from epsbench.models.architectures import build_model
from epsbench.models.loading.trainable import is_custom_architecture
from epsbench.planning.jobs import Job

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_MAX_TINY_PIXEL_COUNT = 16 * 16
_MAX_TINY_PARAMETER_COUNT = 100_000
# A worker takes about as long to start as a tiny model takes for this many passes.
_WORKER_START_PASS_COUNT = 150_000
_MAX_PROCESS_COUNT = 4  # Each process holds its own copy of torch in memory.


def prefers_one_thread(config: RunConfig) -> bool:
    """Return whether every model of `config` is tiny and runs on this machine's CPU, and no thread count is set.

    The result does not depend on the remaining work, so a resumed training uses the thread count that it began with.
    """
    if any(map(os.environ.get, _THREAD_VARIABLES)) or config.execution.executor != "local":
        return False
    shape = config.data.test.images.shape
    if any(device.type != "cpu" for device in config.devices) or math.prod(shape[1:]) > _MAX_TINY_PIXEL_COUNT:
        return False
    recipes = [training.recipe for training in (*config.trainings, config.transfer_source) if training]
    architectures: set[tuple[str | None, int | None]] = {(recipe.arch, recipe.image_size) for recipe in recipes}
    for models in config.external_models.values():
        architectures |= {(model.arch, model.source.image_size) for model in models}
    with fork_seeded_rng("size"):
        for arch, image_size in architectures:
            if arch is None or image_size or is_custom_architecture(arch):
                return False
            parameters = build_model(arch, shape, config.data.dataset.class_count).parameters()
            if sum(parameter.numel() for parameter in parameters) > _MAX_TINY_PARAMETER_COUNT:
                return False
    return True


def can_add_workers(config: RunConfig) -> bool:
    """Return whether the worker count is unset, and the jobs run no user code, which may expect a single process."""
    is_unset = config.execution.workers is None and len(config.devices) == 1
    return is_unset and not config.has_in_memory_inputs and all(map(is_built_in, config.plugin_classes.values()))


def choose_extra_worker_count(jobs: Sequence[Job], core_count: int) -> int:
    """Return the number of workers that repay their start-up, while this process runs the longest of `jobs`."""
    pass_counts = sorted(job.pass_count for job in jobs)[:-1]
    return min(core_count - 1, _MAX_PROCESS_COUNT - 1, len(pass_counts), sum(pass_counts) // _WORKER_START_PASS_COUNT)


@contextmanager
def use_thread_count(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
