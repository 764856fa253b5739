"""Runs every check of `bench doctor`."""

from collections.abc import Iterator

import torch

from epsbench.doctor.attack import check_default_attack
from epsbench.doctor.backends import check_backends
from epsbench.doctor.results import DoctorResult
from epsbench.doctor.training import check_captured_training
from epsbench.runtime.backends.base import BackendOption
from epsbench.runtime.devices import use_device


def run_checks(device: torch.device, backend: BackendOption = "auto") -> Iterator[DoctorResult]:
    """Yield the result of each check on `device` as it finishes. A forced `backend` is the only one that is checked."""
    with use_device(device):
        yield from check_backends(device, backend)
        yield from check_captured_training(device)
        yield from check_default_attack(device, backend)
