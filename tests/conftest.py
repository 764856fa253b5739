import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from safetensors.torch import load_file

from epsbench.data.builtin import BuiltinDataset
from epsbench.models.architectures import build_model
from epsbench.reporting import figure_files
from epsbench.reporting.figure_format import FIGURE_SUFFIXES, Figure
from support import DIGITS_WEIGHTS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=12)
settings.load_profile("seeded")

# Tests run in parallel, so each test and each command that it starts uses one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def blank_figures(request, monkeypatch):
    """Skip drawing, which takes longer than most runs, except in the tests that are marked to draw."""
    if not request.node.get_closest_marker("draws_figures"):
        monkeypatch.setattr(Figure, "render_files", lambda _: dict.fromkeys(FIGURE_SUFFIXES, b"blank"))
        monkeypatch.setattr(figure_files, "_MAX_WORKER_COUNT", 1)  # A worker process would draw.


@pytest.fixture(scope="session")
def digits():
    return BuiltinDataset("digits", Path()).test.load_batch()


@pytest.fixture
def robust_model():
    """Return small-cnn after PGD training on the digits."""
    model = build_model("small-cnn", (1, 8, 8), 10)
    model.load_state_dict(load_file(DIGITS_WEIGHTS))
    return model.eval()


@pytest.fixture(scope="session")
def cifar_directory():
    if "EPSBENCH_DATA_DIR" not in os.environ:
        pytest.skip("set EPSBENCH_DATA_DIR to a directory that holds CIFAR-10")
    return Path(os.environ["EPSBENCH_DATA_DIR"])
