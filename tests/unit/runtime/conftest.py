"""Fixtures that run the GPU's code paths on a CPU."""

import pytest
import torch

from epsbench.runtime import devices
from epsbench.runtime.backends import compilation, cuda_graphs


class RerunningRecorder:
    """Replaces a graph's replay with a rerun of the captured function, which exercises the bookkeeping around it."""

    def warm_up(self, operation):
        return operation()

    def capture_graph(self, operation):
        return torch.enable_grad()(operation)


@pytest.fixture
def mock_gpu(monkeypatch):
    """Give the CPU float16, bucketing and mock graphs. Return the recorder's class, so that a test can patch it."""
    monkeypatch.setattr(devices, "is_gpu", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "GraphRecorder", RerunningRecorder)
    monkeypatch.setattr(cuda_graphs, "reject_host_sync", lambda operation: operation())
    return RerunningRecorder


@pytest.fixture
def aot_eager_compiler(monkeypatch):
    """Make the `compile` backend trace both passes, but generate no code."""
    monkeypatch.setattr(compilation, "COMPILER", "aot_eager")
    monkeypatch.setattr(compilation.CompileBackend, "check_device", lambda self, device: None)
