"""Inexpensive checks for gradient masking and for attacks that are too weak."""

from collections.abc import Iterator

import torch
from torch import Tensor

from epsbench.core.attack import Target, compute_class_margins, compute_targeted_margin, margin_loss
from epsbench.core.batch import Batch
from epsbench.core.threats import Threat, broadcast_per_image

STOCHASTIC_WARNING = "the model's output is random"
NOISY_GRADIENT_WARNING = "gradients change between calls on the same image"
VANISHING_GRADIENT_WARNING = "gradients vanish"
INCONSISTENT_GRADIENT_WARNING = "gradients disagree with finite differences"
DISCONTINUITY_WARNING = "the model is discontinuous, so its gradients do not reflect the jumps in its output"

MASKING_CHECK_IMAGE_COUNT = 16
_ROBUST_CHECK_IMAGE_COUNT = 64
# Finite-difference step sizes, as fractions of the radius. A correct gradient agrees with at least one of them.
_FINITE_DIFFERENCE_FRACTIONS = (1 / 2, 1 / 16, 1 / 256, 1 / 1024)

_SUBINTERVAL_COUNT = 16
_MAX_SEGMENT_COUNT = 8
# Large images have small shards, and every shard is checked, so this limit on pixel values reduces their segments.
_MAX_SEGMENT_VALUE_COUNT = 2**17
_MAX_DISCONTINUITY = 0.25


def detect_gradient_masking(model: Target, batch: Batch, threat: Threat) -> str | None:
    """Return a warning that states why gradient attacks would overestimate the robustness of `model`, or None."""
    if model.is_stochastic:
        return STOCHASTIC_WARNING
    model, batch = model.exact, batch[:MASKING_CHECK_IMAGE_COUNT]
    if threat.is_sparse:  # The checks need dense steps, so they run in an L2 ball that sparse perturbations reach.
        threat = Threat.parse({"norm": "l2", "eps": round(min(threat.radius, threat.radius**0.5) / 4, 6)})
    # The points avoid the 8-bit pixel grid and the bounds 0 and 1, where unmasked models can be non-differentiable.
    points = threat.random_start(batch.images).lerp(batch.images, 0.5).clamp(1e-3, 1 - 1e-3)
    logits, gradient = model.gradient(points, margin_loss, batch.labels)
    _, repeated_gradient = model.gradient(points, margin_loss, batch.labels)
    failures = {
        "gradients are not finite": ~(gradient.isfinite().all() & margin_loss(logits, batch.labels).isfinite().all()),
        VANISHING_GRADIENT_WARNING: (threat.dual_norm(gradient) == 0).float().mean() > 0.25,
        NOISY_GRADIENT_WARNING: (repeated_gradient - gradient).norm() > 0.02 * gradient.norm(),
    }
    for warning, has_failed in zip(failures, torch.stack(list(failures.values())).tolist(), strict=True):
        if has_failed:
            return warning

    def matches_finite_difference(step_size: float) -> bool:
        step = step_size * threat.direction(gradient)
        upper, lower = (points + step).clamp(0, 1), (points - step).clamp(0, 1)
        measured = margin_loss(model(upper), batch.labels) - margin_loss(model(lower), batch.labels)
        predicted = (gradient * (upper - lower)).sum(dim=(1, 2, 3))
        return bool(((measured / predicted - 1).abs() < 0.2).float().mean() >= 0.5)

    step_sizes = (fraction * threat.radius for fraction in _FINITE_DIFFERENCE_FRACTIONS)
    if threat.radius and not any(map(matches_finite_difference, step_sizes)):
        return INCONSISTENT_GRADIENT_WARNING
    segment_count = min(_MAX_SEGMENT_COUNT, max(2, _MAX_SEGMENT_VALUE_COUNT // points[0].numel()))

    def is_discontinuous(model_variant: Target) -> bool:
        scores = measure_discontinuity(model_variant, points[:segment_count], batch.labels[:segment_count], threat)
        return all(score > _MAX_DISCONTINUITY for score in scores)

    # Discontinuities caused by rounding are ignored, because the gradients already agree with finite differences.
    if threat.radius and is_discontinuous(model) and is_discontinuous(model.straight_through(skips_rounding=True)):
        return DISCONTINUITY_WARNING
    return None


def measure_discontinuity(model: Target, images: Tensor, labels: Tensor, threat: Threat) -> Iterator[float]:
    """Yield the fraction of the targeted margin's variation that its gradient does not account for, at two scales.

    The first score covers the segment from each image to its FGSM point. High curvature also raises it, so the
    second covers only the subinterval with the largest error, where curvature is resolved and a discontinuity is not.
    """
    targets = compute_class_margins(model(images), labels).argmax(dim=1)
    _, gradient = model.gradient(images, compute_targeted_margin, labels, targets)
    starts, spans = images, (images + threat.radius * threat.direction(gradient)).clamp(1e-3, 1 - 1e-3) - images
    # A chunk holds as many complete segments as fit in the model's batch, which bounds memory for large images.
    chunk_size = max(1, model.batch_size // (_SUBINTERVAL_COUNT + 1))
    for model_variant in (model, model.reference):
        steps = spans / _SUBINTERVAL_COUNT
        chunks = zip(*(tensor.split(chunk_size) for tensor in (starts, steps, labels, targets)), strict=True)
        errors = torch.cat([_compute_subinterval_errors(model_variant, *chunk) for chunk in chunks])
        yield errors.sum(dim=1).mean().item()
        starts, spans = starts + broadcast_per_image(errors.argmax(dim=1)) * steps, steps


def _compute_subinterval_errors(
    model: Target, starts: Tensor, steps: Tensor, labels: Tensor, targets: Tensor
) -> Tensor:
    """Return |measured − predicted| / Σ|measured| for the margin's change over each subinterval of each segment.

    The prediction applies the trapezoid rule to the gradients at the endpoints of the subinterval.
    """
    offsets = torch.arange(_SUBINTERVAL_COUNT + 1, device=starts.device)
    points = starts[:, None] + broadcast_per_image(offsets) * steps[:, None]
    loss_arguments = labels.repeat_interleave(len(offsets)), targets.repeat_interleave(len(offsets))
    logits, gradients = model.gradient(points.flatten(0, 1), compute_targeted_margin, *loss_arguments)
    measured = compute_targeted_margin(logits, *loss_arguments).view(len(starts), -1).diff(dim=1)
    slopes = (gradients.view_as(points) * steps[:, None]).sum(dim=(2, 3, 4))
    predicted = (slopes[:, 1:] + slopes[:, :-1]) / 2
    # Without this term in the denominator, a nearly constant margin would be scored by its rounding error alone.
    relative_error = 1e-5 if model.float32 is model else 1e-2
    rounding_error = relative_error * logits.view(len(starts), -1).abs().amax(dim=1, keepdim=True)
    return ((measured - predicted).abs() / (measured.abs() + rounding_error).sum(dim=1, keepdim=True)).nan_to_num(0)


def detect_flat_gradients(model: Target, robust_batch: Batch, threat: Threat) -> str | None:
    """Return a warning if at least two of the first images of `robust_batch` have a zero gradient, or None.

    `detect_gradient_masking` requires zero gradients on over a quarter of the images. A partially masked model has
    fewer, but they accumulate in `robust_batch`, the images on which an attack failed.
    """
    batch = robust_batch[:_ROBUST_CHECK_IMAGE_COUNT]
    if not len(batch):
        return None
    # The gradient is taken at a random point, because an unmasked model can be flat around a clean image.
    _, gradient = model.exact.gradient(threat.random_start(batch.images), margin_loss, batch.labels)
    flat_count = (threat.dual_norm(gradient.nan_to_num_(0)) == 0).sum()
    return "gradients vanish on some of the images on which the attack failed" if flat_count >= 2 else None


def detect_weak_search(model: Target, robust_batch: Batch, threat: Threat) -> str | None:
    """Return a warning if one gradient step succeeds on many of the first images of `robust_batch`, or None."""
    batch = robust_batch[:_ROBUST_CHECK_IMAGE_COUNT]
    if not len(batch):
        return None
    _, gradient = model.exact.gradient(batch.images, margin_loss, batch.labels)
    points = threat.take_step(batch.images, gradient.nan_to_num_(0), batch.images, 1)
    if (~model.check_correct(points, batch.labels)).sum() >= max(3, 0.1 * len(batch)):
        return "the attack is too weak: a single gradient step succeeds on many of the images on which it failed"
    return None
