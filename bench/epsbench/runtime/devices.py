"""Parses device names, and queries the hardware."""

import platform
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from epsbench.core.errors import InputError
from epsbench.core.records import Machine


def parse_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, separator, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if device_type != "cuda" or (separator and not index.isdecimal()):
        raise InputError(f"no such device: {name!r}. Use auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"no such device: {name!r}. This machine has {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", int(index or 0))


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current CUDA device, if it is one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def is_gpu(device: torch.device) -> bool:
    """Return whether `device` gets float16, bucketing and graphs. Tests patch this to run that code on a CPU."""
    return device.type == "cuda"


def prefers_bfloat16(device: torch.device, shape: tuple[int, ...]) -> bool:
    """Return whether `device` has native bfloat16 and, on a CPU, images of `shape` are large enough to benefit."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu" and torch.Size(shape).numel() >= 512 and "avx512_bf16" in _read_cpu_info().get("flags", "")
    )


def get_synchronized_time(device: torch.device) -> float:
    """Wait for the work queued on `device`, and return a monotonic time in seconds."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def measure_seconds(operation: Callable[[], object], device: torch.device, repeat_count: int = 5) -> float:
    """Return the mean seconds of `repeat_count` calls of `operation` on `device`, after one warm-up call."""
    operation()
    start_time = get_synchronized_time(device)
    for _ in range(repeat_count):
        operation()
    return (get_synchronized_time(device) - start_time) / repeat_count


def get_machine_info(device: torch.device) -> Machine:
    processor = _read_cpu_info().get("model name") or platform.processor() or platform.machine()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return Machine(device=name, threads=torch.get_num_threads(), versions=_get_package_versions())


@cache
def _get_package_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        name: version(name) for name in ("epsbench", "torch", "pyautoattack")
    }


@cache
def _read_cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
