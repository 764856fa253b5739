"""Checks the default attack against a linear model, whose robust images are known in closed form."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from epsbench import api
from epsbench.core.manifests import get_attack_manifest
from epsbench.doctor.networks import CLASS_COUNT
from epsbench.doctor.results import DoctorResult, run_check
from epsbench.runtime.agreement import DisagreementError
from epsbench.runtime.backends.base import BackendOption

_IMAGE_SHAPE, _IMAGE_COUNT = (3, 8, 8), 400
# For each norm: its dual's order, and a radius at which about half of the images are robust and the ball is in [0, 1].
_THREATS = {"linf": (1, 0.005), "l2": (2, 0.05)}
# Images whose distance to the boundary is within this fraction of the radius are omitted, as rounding decides them.
_AMBIGUOUS_FRACTION = 0.02


def check_default_attack(device: torch.device, backend: BackendOption) -> Iterator[DoctorResult]:
    attack = get_attack_manifest().default_attack
    for norm in _THREATS:
        check = partial(_compare_with_closed_form, attack, norm, device, backend)
        yield run_check(f"{attack} against a closed form, {norm}", check)


def _compare_with_closed_form(
    attack: str, norm: str, device: torch.device, backend: BackendOption
) -> tuple[float, None]:
    """Return the images that `attack` evaluates per second. Raise DisagreementError if any result is wrong."""
    dual_order, radius = _THREATS[norm]
    images = 0.25 + torch.rand(_IMAGE_COUNT, *_IMAGE_SHAPE) / 2
    linear = nn.Linear(images[0].numel(), CLASS_COUNT).requires_grad_(False)
    linear.bias.copy_(-linear.weight.normal_(std=0.2).sum(dim=1) / 2)
    labels, distances = _compute_boundary_distances(linear, images, dual_order)
    is_unambiguous = (distances / radius - 1).abs() > _AMBIGUOUS_FRACTION
    images, labels, distances = images[is_unambiguous], labels[is_unambiguous], distances[is_unambiguous]
    model = nn.Sequential(nn.Flatten(), linear)
    results = api.evaluate(
        model, images, labels, eps=radius, norm=norm, attack=attack, device=str(device), backend=backend
    )
    (cell,) = (cell for cell in results.cells if cell["attack"] == attack)
    actual, expected = set(cell["survivors"]), set((distances > radius).nonzero()[:, 0].tolist())
    if actual != expected:
        raise DisagreementError(
            f"of {len(images)} images, it missed {len(actual - expected)} that are not robust, "
            f"and reported {len(expected - actual)} robust ones as misclassified"
        )
    return len(images) / cell["seconds"], None


def _compute_boundary_distances(linear: nn.Linear, images: Tensor, dual_order: int) -> tuple[Tensor, Tensor]:
    """Return each image's predicted class y, and its distance to the boundary, minₖ (z_y − zₖ) / ‖w_y − wₖ‖."""
    weight = linear.weight.double()
    logits = images.flatten(1).double() @ weight.T + linear.bias
    largest_logits, labels = logits.max(dim=1)
    distances = (largest_logits[:, None] - logits) / (weight[labels, None] - weight).norm(dual_order, dim=2)
    return labels, distances.scatter(1, labels[:, None], torch.inf).amin(dim=1)
