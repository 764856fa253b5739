"""Weights, source code and helpers that the tests of model loading share."""

from safetensors.torch import load_file

from support import DIGITS_WEIGHTS, run_quietly

STORED_WEIGHTS = load_file(DIGITS_WEIGHTS)
NETWORK_WEIGHTS = {
    name.removeprefix("network."): tensor for name, tensor in STORED_WEIGHTS.items() if name.startswith("network.")
}
NETWORK_SOURCE = """
    from torch import nn

    def build():
        return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
"""
CLEAN_ARGS = ["--attack", "clean", "--n", 60]


def list_robust_indices(**options):
    """Return each model's robust indices under FGSM, which change with the normalization and the activation."""
    cells = run_quietly(**{"attack": "fgsm", "eps": 0.2, "n": 120} | options).cells
    assert all(cell["reliable"] for cell in cells)
    return [cell["survivors"] for cell in cells if cell["attack"] == "fgsm"]
