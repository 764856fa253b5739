"""Responses to gradient masking: mitigation, escalation to stronger attacks, and a short black-box check."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from epsbench.core.attack import Attack, Target, margin_loss
from epsbench.core.batch import Batch
from epsbench.core.gradient_masking import (
    DISCONTINUITY_WARNING,
    INCONSISTENT_GRADIENT_WARNING,
    NOISY_GRADIENT_WARNING,
    STOCHASTIC_WARNING,
    VANISHING_GRADIENT_WARNING,
    detect_gradient_masking,
)
from epsbench.core.threats import Threat, broadcast_per_image
from epsbench_attacks.autoattack import ApgdTargeted, Square
from epsbench_attacks.search import copy_to_device
from epsbench_attacks.sparse_rs import SparseRs

_EOT_SAMPLE_COUNT = 16
_ESCALATION_QUERY_COUNT = 1000
_BLACK_BOX_IMAGE_COUNT = 6
_BLACK_BOX_ROUND_COUNT = 5
_BLACK_BOX_WIDTH = 8
BLACK_BOX_SUCCESS_WARNING = "a short black-box attack succeeded on an image on which the gradient attack failed"


@dataclass(frozen=True)
class Mitigation:
    """The model whose gradients the attack follows, with info messages and reliability warnings about it."""

    model: Target
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def mitigate_masking(model: Target, batch: Batch, threat: Threat, draw_count: int | None = None) -> Mitigation:
    """Check `model` for gradient masking, and apply EOT or straight-through gradients where they can help."""
    warning = detect_gradient_masking(model, batch, threat)
    if warning is None:
        return Mitigation(model)
    if warning in (STOCHASTIC_WARNING, NOISY_GRADIENT_WARNING):
        draw_count = draw_count or _EOT_SAMPLE_COUNT
        note = f"gradients were averaged over {draw_count} samples (EOT)"
        return Mitigation(model.exact.with_eot(draw_count), notes=(note,), warnings=(warning,))
    if warning == DISCONTINUITY_WARNING:
        return Mitigation(model, warnings=(warning,))
    straight_through_model = model.straight_through()
    remaining_warning = detect_gradient_masking(straight_through_model, batch, threat)
    if remaining_warning is None:
        note = f"{warning}, so straight-through gradients were used for rounding and detached tensors"
        return Mitigation(straight_through_model, notes=(note,))
    if remaining_warning == VANISHING_GRADIENT_WARNING:
        bypassed_model = model.bypass_preprocessing()
        if (bypassed_warning := detect_gradient_masking(bypassed_model, batch, threat)) != remaining_warning:
            note = f"{warning}, so the steps before the model's first layer were given an identity gradient"
            return Mitigation(bypassed_model, notes=(note,), warnings=(bypassed_warning,) if bypassed_warning else ())
    warnings = (warning, DISCONTINUITY_WARNING) if remaining_warning == DISCONTINUITY_WARNING else (warning,)
    return Mitigation(straight_through_model, warnings=warnings)


def list_escalation_attacks(warnings: tuple[str, ...], threat: Threat) -> list[Attack]:
    """Return the attacks to run on the images that remain correct after a search that raised `warnings`."""
    if threat.is_discrete:
        return [SparseRs(queries=_ESCALATION_QUERY_COUNT)] if warnings else []
    if DISCONTINUITY_WARNING in warnings or INCONSISTENT_GRADIENT_WARNING in warnings:
        # Each iterate crosses new discontinuities, so successes come from many unpruned steps and from restarts.
        return [ApgdTargeted(), Square(), ApgdTargeted()]
    return [Square(queries=_ESCALATION_QUERY_COUNT)] if warnings else []


def run_black_box_check(model: Target, batch: Batch, threat: Threat, rows: np.ndarray) -> tuple[np.ndarray, Tensor]:
    """Run a short random search on the first few `rows` of `batch`. Return the rows on which it succeeds, and examples.

    As in Square, it starts from vertical stripes and replaces random squares. Each round tries several in one batch.
    """
    rows = rows[:_BLACK_BOX_IMAGE_COUNT]
    subset = batch[copy_to_device(rows, batch.images.device)]
    if threat.is_sparse:  # Its dense patterns are no perturbation in L1 or L0.
        return rows[:0], subset.images[:0]
    if not len(rows):
        return rows, subset.images
    images, labels = (each.repeat_interleave(_BLACK_BOX_WIDTH, dim=0) for each in (subset.images, subset.labels))
    signs = torch.randn_like(images[:, :, :1]).sign().expand_as(images)
    best_signs, best_margins = signs[::_BLACK_BOX_WIDTH], torch.full_like(subset.images[:, 0, 0, 0], -torch.inf)
    offsets = torch.arange(0, len(images), _BLACK_BOX_WIDTH, device=images.device)
    for _ in range(_BLACK_BOX_ROUND_COUNT):
        points = threat.project(images + threat.radius * threat.direction(signs), images)
        margins, choices = margin_loss(model(points), labels).view(-1, _BLACK_BOX_WIDTH).max(dim=1)
        best_signs = signs[offsets + choices].where(broadcast_per_image(margins > best_margins), best_signs)
        best_margins = best_margins.fmax(margins)
        signs = _replace_random_squares(best_signs.repeat_interleave(_BLACK_BOX_WIDTH, dim=0))
    points = threat.project(subset.images + threat.radius * threat.direction(best_signs), subset.images)
    successes = np.flatnonzero(~model.check_correct(points, subset.labels).cpu().numpy())
    return rows[successes], points[copy_to_device(successes, points.device)]


def _replace_random_squares(signs: Tensor) -> Tensor:
    """Return `signs` with one random sign per channel in a random rectangle of about half the height and width."""
    masks = []
    for size in signs.shape[2:]:
        centers = torch.rand(len(signs), 1, device=signs.device) * (size - 1)
        masks.append((torch.arange(size, device=signs.device) - centers).abs() <= max(size / 4, 1 / 2))
    is_replaced = masks[0][:, None, :, None] & masks[1][:, None, None, :]
    return torch.randn_like(signs[:, :, :1, :1]).sign().where(is_replaced, signs)
