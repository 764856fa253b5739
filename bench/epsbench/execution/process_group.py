"""Joins the process group of a training with `--world-size`."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# The other ranks wait this long while rank 0 validates, saves or waits for a lock.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class GroupMember:
    """One process of a group. Without a `store_path`, the group meets at MASTER_ADDR and MASTER_PORT."""

    rank: int
    world_size: int
    backend: str
    store_path: Path | None = None
    """A new file at which the processes of one machine meet."""

    @contextmanager
    def join_group(self) -> Iterator[None]:
        """Initialize torch's default group. After an error it stays open, so that no peer's error hides the cause."""
        if self.store_path:  # A group on one machine listens only on the loopback interface, which is the first.
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, socket.if_indextoname(1))
        store = dist.FileStore(str(self.store_path), self.world_size) if self.store_path else None
        dist.init_process_group(
            self.backend, store=store, rank=self.rank, world_size=self.world_size, timeout=_COLLECTIVE_TIMEOUT
        )
        yield
        dist.destroy_process_group()


def choose_group_backend(devices: Sequence[torch.device]) -> str:
    """Return nccl if each rank has a GPU of its own, which it requires, and otherwise gloo."""
    return "nccl" if all(device.type == "cuda" for device in devices) and len(set(devices)) == len(devices) else "gloo"
