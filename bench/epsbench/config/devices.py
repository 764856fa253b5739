"""Resolves --device, and the device of each rank of a training with --world-size."""

from collections.abc import Collection

import torch

from epsbench.config.options import ExecutionOptions
from epsbench.core.errors import InputError
from epsbench.runtime.devices import parse_device


def resolve_devices(execution: ExecutionOptions) -> tuple[torch.device, ...]:
    if execution.executor != "slurm":
        return tuple(parse_device(name) for name in execution.device)
    # The login node's hardware may differ from the compute nodes', so it is not queried.
    uses_gpu = execution.device[0].startswith("cuda") or execution.has_slurm_gpu_request
    return (torch.device("cuda" if uses_gpu else "cpu"),)


def resolve_rank_devices(
    execution: ExecutionOptions, devices: tuple[torch.device, ...], world_sizes: Collection[int]
) -> tuple[torch.device, ...]:
    """Return a device for each rank of the largest of `world_sizes`, or () unless this process starts a group."""
    world_size, node_count = max(world_sizes, default=1), execution.slurm_parameters.get("nodes", 1)
    if execution.executor != "local":
        if any(size > 1 and (not isinstance(node_count, int) or size % max(1, node_count)) for size in world_sizes):
            raise InputError(f"--world-size {world_size} must be a multiple of --slurm nodes={node_count}")
        return ()
    if world_size == 1:
        return ()
    if devices == (torch.device("cpu"),):
        return devices * world_size
    if execution.device in (["auto"], ["cuda"]):
        devices = tuple(torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    if len(devices) < world_size:
        raise InputError(
            f"--world-size {world_size} needs as many devices, but has only {', '.join(map(str, devices))}"
        )
    return devices[:world_size]
