"""`race`: a targeted margin attack that prunes (image, target class) trials in stages.

Each trial maximizes its target logit minus the true-class logit. It is pruned once its remaining margin exceeds a
calibrated bound on what it can still gain, which for most robust images happens after one step. This
approximates AutoAttack's robust accuracy at a small fraction of its cost. docs/race.md has the measurements.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from epsbench.core.attack import Attack, Proposal, Target
from epsbench.core.batch import Batch
from epsbench.core.gradient_masking import detect_flat_gradients
from epsbench.core.settings import Count, Positive
from epsbench.core.threats import ALL_NORMS, Threat
from epsbench_attacks.gradient import CarliniWagner
from epsbench_attacks.race.engine import DEFAULT_TARGET_COUNT, SearchEngine
from epsbench_attacks.race.masking import (
    BLACK_BOX_SUCCESS_WARNING,
    Mitigation,
    list_escalation_attacks,
    mitigate_masking,
    run_black_box_check,
)
from epsbench_attacks.search import copy_to_device

RestartCount = Annotated[int, Field(ge=0, le=100)]


class PrunedSearchAttack(Attack):
    version = 4
    norms = ALL_NORMS
    comparable_versions = (3,)
    trusts_gradients = False  # These attacks detect and mitigate gradient masking themselves.

    targets: Count = DEFAULT_TARGET_COUNT
    """Number of target classes per image."""
    finals: RestartCount = 10
    """Number of restarts for the trials nearest the boundary. With 0, all refinement stages are skipped."""
    caution: Positive = 1.0
    """Multiplier of every pruning threshold and of each stage's trials per image. Larger values prune less."""


class Race(PrunedSearchAttack):
    """A targeted margin attack that prunes (image, target) trials in stages, and escalates on masked gradients."""

    name = "race"

    tripwire: bool = True
    """Check for gradient masking; if it is detected, mitigate it or escalate to stronger attacks."""

    def passes(self) -> int:
        return 30

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Proposal:
        mitigation = mitigate_masking(model, batch, threat, self.eot_draws) if self.tripwire else Mitigation(model)
        notes, warnings = mitigation.notes, mitigation.warnings
        if model.is_stochastic:
            # One sample of a stochastic model decides nothing, so every image is attacked without pruning.
            points = CarliniWagner().propose(mitigation.model, batch, threat).images
            return Proposal(points, notes=notes, doubts=warnings)
        engine = SearchEngine(mitigation.model, batch, threat, self.targets)
        engine.run_stages(self.finals, self.caution)
        if self.tripwire and not warnings:
            warnings = _check_robust_images(model, engine)
        escalation_attacks = list_escalation_attacks(warnings, threat)
        for attack in escalation_attacks:
            _attack_remaining_images(attack, engine)
        if escalation_attacks:
            attack_labels = " and ".join(dict.fromkeys(attack.label for attack in escalation_attacks))
            notes += (f"the remaining images were also attacked with {attack_labels}",)
        return Proposal(engine.best_points, notes=notes, doubts=() if engine.is_adversarial.all() else warnings)


def _check_robust_images(model: Target, engine: SearchEngine) -> tuple[str, ...]:
    """Return warnings of gradient masking on the images where the search failed, and keep any black-box successes.

    `model` is the model without mitigation.
    """
    batch, robust_rows = engine.batch, np.flatnonzero(~engine.is_adversarial)
    rows, points = run_black_box_check(model, batch, engine.threat, engine.sort_by_clean_margin(robust_rows))
    if len(rows):
        engine.add_examples(rows, points)
        return (BLACK_BOX_SUCCESS_WARNING,)
    robust_batch = batch[copy_to_device(robust_rows, batch.images.device)]
    warning = detect_flat_gradients(engine.model, robust_batch, engine.threat)
    return (warning,) if warning else ()


def _attack_remaining_images(attack: Attack, engine: SearchEngine) -> None:
    """Run `attack` on the images where the search failed. It changes an image only on a verified success."""
    rows = np.flatnonzero(~engine.is_adversarial)
    if not len(rows):
        return
    subset = engine.batch[copy_to_device(rows, engine.batch.images.device)]
    proposal = attack.propose(engine.model.exact.with_eot(1), subset, engine.threat)
    points = proposal.images if isinstance(proposal, Proposal) else proposal
    is_success = ~engine.model.check_correct(points, subset.labels)
    engine.add_examples(rows[is_success.cpu().numpy()], points[is_success])
