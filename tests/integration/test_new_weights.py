"""`bench check --allow-new-weights` passes equal and better weights, and fails worse ones."""

import json

import numpy as np
import pytest
import torch

from epsbench.analysis.statistics import compute_paired_interval
from support import get_usage_error, invoke_cli, write_file

MODEL = """
import torch

class Threshold(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.limit = torch.nn.Parameter(torch.zeros(()))

    def forward(self, images):
        # The first two pixels are 0 and 1, so that no normalization changes the result.
        black, white, value = images.flatten(1)[:, :3].T
        margins = self.limit - (value - black) / (white - black)
        return torch.stack([margins, -margins], dim=1)
"""


def save_weights(correct_count, path="model.pt"):
    """Save weights under which the first `correct_count` of the 200 images are correct."""
    torch.save({"limit": torch.tensor(correct_count / 200)}, path)


@pytest.fixture(autouse=True)
def baseline():
    images = np.array([[[0, 1, (index + 0.5) / 200]] for index in range(200)])
    np.savez("data.npz", x=images, y=np.zeros(200))
    write_file("model.py", MODEL), save_weights(160)
    options = "--dataset", "data.npz", "--model", "model.py:Threshold", "--weights", "model.pt", "--eps", 0.001
    invoke_cli("check", "baseline.json", "--update", *options, "--attack", "fgsm")


def run_check(*options, status=0):
    return json.loads(invoke_cli("check", "baseline.json", "--json", *options, status=status).stdout)["checks"]


@pytest.mark.parametrize(
    ("correct_count", "margin", "status"),
    [(160.01, 0, 0), (180, 0, 0), (158, 0, 0), (145, 0, 1), (145, "5%", 0), (120, 5, 1)],
)
def test_check_result_follows_the_paired_difference_and_the_margin(correct_count, margin, status):
    save_weights(correct_count, "pull-request.pt")
    checks = run_check("--weights", "pull-request.pt", "--allow-new-weights", "--margin", margin, status=status)
    for check in checks:
        assert check["difference"] == pytest.approx((round(correct_count) - 160) / 200)
        assert check["interval"][0] < check["difference"] < check["interval"][1]
        assert "95% interval" in check["detail"]


def test_changed_file_needs_the_option_and_a_changed_protocol_still_fails():
    save_weights(180)
    assert "--allow-new-weights" in run_check(status=1)[0]["detail"]
    run_check("--allow-new-weights")
    assert "protocol changed" in run_check("--allow-new-weights", "--n", 100, status=1)[0]["detail"]
    assert "needs --allow-new-weights" in get_usage_error("check", "baseline.json", "--margin", 1)
    assert "percentage points" in get_usage_error("check", "baseline.json", "--allow-new-weights", "--margin", "-1")


def test_interval_has_its_coverage():
    counts = np.random.default_rng(0).multinomial(300, [0.03, 0.06, 0.91], 4000)
    intervals = np.array([compute_paired_interval(gained, lost, 300, 0.95) for gained, lost, _ in counts])
    assert ((intervals[:, 0] <= -0.03) & (intervals[:, 1] >= -0.03)).mean() == pytest.approx(0.95, abs=0.015)
