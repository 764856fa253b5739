"""Validation of an attack's candidates, and their scoring on the reference model in float32."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from epsbench.core.attack import Attack, Proposal
from epsbench.core.batch import Batch
from epsbench.core.errors import JobError
from epsbench.core.gradient_masking import (
    MASKING_CHECK_IMAGE_COUNT,
    STOCHASTIC_WARNING,
    detect_flat_gradients,
    detect_gradient_masking,
    detect_weak_search,
)
from epsbench.core.records import Cost, Outcome, join_backend_names
from epsbench.core.threats import Threat, broadcast_per_image
from epsbench.evaluation.overflow import run_with_float32_retry
from epsbench.runtime.cost import CostMeter
from epsbench.runtime.optimized import OptimizedModel

VERSION = 2
"""Part of every shard's cache key. Increment it when a change to the evaluator or the runtime changes results."""

_SCORING_SAMPLE_COUNT = 32
# The checks of robust images take them from this many of a shard's first attacked images.
_ROBUST_CHECK_POOL_SIZE = 128
_MAX_SHARD_VALUE_COUNT = 2**23
_BOUNDARY_OVERSHOOT = 1e-3
_INVALID_CANDIDATE_WARNING = "some candidates were not finite, or outside the ball or [0, 1], and were projected"
BATCH_DEPENDENCE_WARNING = "a prediction depends on the other images in its batch, as with BatchNorm in train mode"


def list_shard_ranges(
    attack: Attack, image_count: int, shape: tuple[int, int, int], device: torch.device
) -> list[tuple[int, int]]:
    """Return the (start, stop) image range of each shard. Shards bound memory and the work lost on interruption."""
    cpu_shard_size = max(1, min(attack.shard_size, _MAX_SHARD_VALUE_COUNT // math.prod(shape)))
    shard_size = 10 * cpu_shard_size if device.type == "cuda" else cpu_shard_size
    return [(start, min(start + shard_size, image_count)) for start in range(0, image_count, shard_size)]


@dataclass(frozen=True)
class ValidatedProposal:
    """A proposal for a whole batch, in which every candidate satisfies the threat model."""

    proposal: Proposal
    radius_indices: Tensor
    max_unprojected_norm: float
    """The largest perturbation norm before projection, or 0 if every candidate was valid."""
    cost: Cost
    is_clean_correct: Tensor | None
    """A mask of the clean images that the attacked model classifies correctly, or None if it was not computed."""
    backend: str
    """The backend that ran the attack. See `Shard.backend`."""
    distances: Tensor | None = None
    """For a minimum-norm attack, the norm of each verified perturbation, which is infinite for a failure."""


def attack_and_score(attack: Attack, model: OptimizedModel, batch: Batch, threat: Threat) -> tuple[Outcome, Tensor]:
    validated = generate_examples(attack, model, batch, threat)
    return score_examples(validated, attack, model, batch, threat, validated.is_clean_correct)


def generate_examples(attack: Attack, model: OptimizedModel, batch: Batch, threat: Threat) -> ValidatedProposal:
    """Run `attack` on `batch`, project invalid candidates, and add reliability warnings.

    Misclassified images are skipped, unless `model` is stochastic or `attack.attacks_misclassified` is set. If float16
    overflows, all of this is repeated in float32, and the cost includes both attempts.
    """
    meter = CostMeter(model.state.passes, batch.images.device)
    model.state.used_backends.clear()
    if attack.eot_draws and model.is_stochastic:
        model = model.with_eot(attack.eot_draws)
    return run_with_float32_retry(
        lambda view: _generate_examples_once(attack, view, batch, threat, meter),
        model,
        batch.images.device,
        f"{attack.label} on {len(batch)} images",
    )


def _generate_examples_once(
    attack: Attack, model: OptimizedModel, batch: Batch, threat: Threat, meter: CostMeter
) -> ValidatedProposal:
    radii = batch.images.new_tensor([float(radius) for radius in attack.get_radii(threat)])
    if model.is_stochastic or attack.attacks_misclassified:
        is_clean_correct, rows = None, torch.arange(len(batch), device=radii.device)
    else:
        is_clean_correct = model.check_correct(batch.images, batch.labels)
        rows = is_clean_correct.nonzero()[:, 0]
    radius_indices = torch.zeros_like(batch.labels)
    distances = batch.images.new_zeros(len(batch)) if attack.minimizes_norm else None
    needs_search = radii[-1] or attack.minimizes_norm or attack.role_traits.has_targets
    if not len(rows) or not needs_search or not attack.role_traits.perturbs_images:
        cost, backend = meter.get_cost(), model.backend_name
        return ValidatedProposal(
            Proposal(batch.images), radius_indices, 0.0, cost, is_clean_correct, backend, distances
        )

    # Indexing copies the batch, so an attack that modifies its input cannot move the center of the ball.
    proposal = _run_attack(attack, model, batch[rows], threat)
    if proposal.radius_indices is not None:
        radius_indices[rows] = proposal.radius_indices
    if proposal.targets is not None:  # A skipped image keeps its label as its target, and so is not counted.
        proposal = replace(proposal, targets=batch.labels.index_put((rows,), proposal.targets))
    if distances is not None:
        points, distances[rows] = _measure_distances(proposal.images, model, batch[rows], threat)
        proposal = replace(proposal, images=points)
    proposal, max_norm = _project_candidates(proposal, attack, batch.images[rows], threat, radii[radius_indices[rows]])
    examples = batch.images.index_put((rows,), proposal.images)
    cost = meter.get_cost()  # The reliability checks do not count toward the attack's cost.
    warnings = _check_reliability(attack, model, batch, threat, rows, proposal.images)
    proposal = replace(proposal, images=examples, doubts=(*proposal.doubts, *warnings))
    backend = join_backend_names(model.state.used_backends) or model.backend_name
    return ValidatedProposal(proposal, radius_indices, max_norm, cost, is_clean_correct, backend, distances)


def _run_attack(attack: Attack, model: OptimizedModel, batch: Batch, threat: Threat) -> Proposal:
    """Return the proposal of `attack`, or raise JobError if it is not a tensor with the shape of `batch.images`."""
    expected_shape = batch.images.shape
    with torch.enable_grad():
        result = attack.propose(model, batch, threat)
    proposal = result if isinstance(result, Proposal) else Proposal(result)
    if not isinstance(proposal.images, Tensor) or proposal.images.shape != expected_shape:
        actual = getattr(proposal.images, "shape", type(proposal.images).__name__)
        raise JobError(f"{attack.name} must propose a tensor of shape {tuple(expected_shape)}, not {actual}")
    if attack.role_traits.has_targets and getattr(proposal.targets, "shape", None) != batch.labels.shape:
        raise JobError(f"{attack.name} has the role targeted, so it must return a Proposal with one target per image")
    return proposal


def _measure_distances(
    candidates: Tensor, model: OptimizedModel, batch: Batch, threat: Threat
) -> tuple[Tensor, Tensor]:
    """Return `candidates`, with the clean image for each outside the ball, and each misclassified one's distance."""
    points = candidates.detach().to(batch.images)
    points = points.where(points.isfinite(), batch.images).clamp(0, 1)
    is_correct = model.check_correct(points, batch.labels)
    # These attacks end on the decision boundary, where rounding decides the class. Such a point moves just beyond it.
    if not threat.is_discrete and is_correct.any():
        extended = batch.images.lerp(points, 1 + _BOUNDARY_OVERSHOOT).clamp(0, 1)
        points = extended.where(broadcast_per_image(is_correct), points)
        is_correct = is_correct & model.check_correct(points, batch.labels)
    distances = threat.size(points - batch.images).masked_fill(is_correct, torch.inf)
    return points.where(broadcast_per_image(threat.contains(points, batch.images)), batch.images), distances


def _project_candidates(
    proposal: Proposal, attack: Attack, images: Tensor, threat: Threat, radii: Tensor
) -> tuple[Proposal, float]:
    """Return `proposal` with every candidate within `radii` of `images`, and the `max_unprojected_norm`."""
    points = proposal.images.detach().to(images)
    is_invalid = ~threat.contains(points, images, radii)
    if not is_invalid.any():
        return replace(proposal, images=points), 0.0
    points = torch.where(points.isfinite(), points, images)
    max_norm = threat.size(points - images).max().item()
    points = torch.where(broadcast_per_image(is_invalid), threat.project(points, images, radii), points)
    warnings = proposal.doubts if attack.may_exceed_budget else (*proposal.doubts, _INVALID_CANDIDATE_WARNING)
    return replace(proposal, images=points, doubts=warnings), max_norm


def _check_reliability(
    attack: Attack, model: OptimizedModel, batch: Batch, threat: Threat, rows: Tensor, candidates: Tensor
) -> list[str]:
    """Return warnings of gradient masking or a weak attack, given the `candidates` for `batch[rows]`."""
    if not attack.trusts_gradients:
        return []
    if warning := detect_gradient_masking(model, batch[rows[:MASKING_CHECK_IMAGE_COUNT]], threat):
        return [warning]
    if not attack.role_traits.is_white_box:
        return []
    pool = batch[rows[:_ROBUST_CHECK_POOL_SIZE]]
    robust_batch = pool[model.check_correct(candidates[:_ROBUST_CHECK_POOL_SIZE], pool.labels)]
    detectors = [detect_flat_gradients] if attack.is_single_step else [detect_flat_gradients, detect_weak_search]
    return [warning for detector in detectors if (warning := detector(model, robust_batch, threat))]


def score_examples(
    validated: ValidatedProposal,
    attack: Attack,
    model: OptimizedModel,
    batch: Batch,
    threat: Threat,
    is_clean_correct: Tensor | None = None,
) -> tuple[Outcome, Tensor]:
    """Score `validated` on `model`, and return the outcome and the examples that reproduce it.

    `is_clean_correct` is computed if it is None. A stochastic model ignores it, and is scored by a majority of samples.
    """
    meter = CostMeter(model.state.passes, batch.images.device)
    proposal, examples, traits = validated.proposal, validated.proposal.images, attack.role_traits
    warnings, expected_correct, corrected_count = list(proposal.doubts), None, 0
    if model.reference_model.is_batch_dependent:
        warnings.append(BATCH_DEPENDENCE_WARNING)
    target_hits, is_own_class = None, torch.zeros_like(batch.labels, dtype=torch.bool)
    if proposal.targets is not None:
        target_hits, is_own_class = model.check_correct(examples, proposal.targets), proposal.targets == batch.labels
    if model.is_stochastic:
        probabilities = _estimate_correct_probability(model, examples, batch.labels)
        is_robust, is_clean_correct = probabilities > 0.5, torch.ones_like(probabilities, dtype=torch.bool)
        expected_correct = None if traits.has_many_radii else probabilities.sum().item()
        if traits.perturbs_images:
            warnings.append(STOCHASTIC_WARNING)
    else:
        if is_clean_correct is None:
            is_clean_correct = model.check_correct(batch.images, batch.labels)
        is_robust = _check_examples_correct(model, batch, examples, is_clean_correct)
        corrected_count = int((is_robust & ~is_clean_correct).sum())
        # The clean image is in the ball too, so a misclassified clean image is its own adversarial example.
        if examples is not batch.images:
            is_kept = is_clean_correct if target_hits is None else is_clean_correct | (target_hits & ~is_robust)
            examples = torch.where(broadcast_per_image(is_kept), examples, batch.images)
    robust_radius_counts = torch.where(is_robust, len(attack.get_radii(threat)), validated.radius_indices)
    outcome = Outcome(
        indices=batch.indices.tolist(),
        withstood=robust_radius_counts.where(is_clean_correct, 0).tolist(),
        expected_correct=expected_correct,
        rescued=corrected_count,
        spill=validated.max_unprojected_norm,
        progress=proposal.robust_count_per_step,
        labels=None if traits.perturbs_images else batch.labels.tolist(),
        notes=list(proposal.notes),
        doubts=list(dict.fromkeys(warnings)),
        distances=None
        if validated.distances is None
        else _list_values(validated.distances, validated.distances.isfinite()),
        target_hits=None if target_hits is None else _list_values(target_hits.int(), ~is_own_class),
        cost=Cost.from_parts([validated.cost, meter.get_cost()]),
    )
    return outcome, examples


def _list_values(values: Tensor, is_defined: Tensor) -> list[Any]:
    return [value if keep else None for value, keep in zip(values.tolist(), is_defined.tolist(), strict=True)]


def _estimate_correct_probability(model: OptimizedModel, examples: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([model.check_correct(examples, labels) for _ in range(_SCORING_SAMPLE_COUNT)]).float().mean(0)


def _check_examples_correct(model: OptimizedModel, batch: Batch, examples: Tensor, is_clean_correct: Tensor) -> Tensor:
    """Return a mask of the correctly classified `examples`. Unperturbed examples reuse `is_clean_correct`."""
    if examples is batch.images:
        return is_clean_correct
    is_perturbed = (examples != batch.images).flatten(1).any(dim=1)
    is_correct = is_clean_correct.clone()
    if is_perturbed.any():
        is_correct[is_perturbed] = model.check_correct(examples[is_perturbed], batch.labels[is_perturbed])
    return is_correct
