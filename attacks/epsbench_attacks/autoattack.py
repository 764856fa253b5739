"""The official AutoAttack ensemble (Croce and Hein, 2020), run by pyautoattack on the optimized model."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from epsbench.core.attack import Attack, Proposal, Target
from epsbench.core.batch import Batch
from epsbench.core.roles import Role
from epsbench.core.settings import Count
from epsbench.core.threats import DENSE_NORMS, Threat
from epsbench_attacks.search import get_rounding_tolerance

_TARGET_COUNT = 9
_PLUS_RESTART_COUNT = 5
_RAND_DRAW_COUNT = 20
_DLR_MIN_CLASS_COUNT = 4
# pyautoattack warns if Square alone succeeds on more than this fraction of the images.
_SQUARE_WARNING_FRACTION = 0.002
_SQUARE_WARNING = "AutoAttack warns that Square misclassified images on which its gradient attacks failed"
# pyautoattack's warnings contain counts that differ between shards, so each is replaced by a constant message.
_WARNINGS_BY_PATTERN = {
    "zero gradient": "AutoAttack warns that some images have zero gradients",
    "randomized defense": "AutoAttack warns that the model seems to be randomized",
    "dynamic defense": "AutoAttack warns that the model seems to be a dynamic defense, which computes gradients itself",
}


@dataclass(frozen=True)
class AutoAttackAdapter:
    """Adapts `model` to pyautoattack, which needs contiguous gradients and, for targeted DLR, four classes."""

    model: Target
    image_size: torch.Size
    """The height and width of the images before `_pad_for_square`."""

    def __call__(self, images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled():
            images = images.view_as(images)
            images.register_hook(Tensor.contiguous)
        logits = self.model(self.remove_padding(images))
        missing_class_count = max(0, _DLR_MIN_CLASS_COUNT - self.model.classes)
        extra_logits = [logits.detach().amin(dim=1, keepdim=True) - 100] * missing_class_count
        if self.model.float32 is not self.model:
            extra_logits.append(_make_near_tie_logit(logits.detach(), get_rounding_tolerance(self.model)))
        return torch.cat([logits, *extra_logits], dim=1) if extra_logits else logits

    def remove_padding(self, images: Tensor) -> Tensor:
        height, width = self.image_size
        return images if images.shape[2:] == self.image_size else images[..., :height, :width]


def _make_near_tie_logit(logits: Tensor, tolerance: float) -> Tensor:
    """Return an extra logit: the largest where the top two `logits` are within relative `tolerance`, else the smallest.

    pyautoattack then reports a near tie as a success, so the image is verified or retried in higher precision.
    """
    largest, second_largest = logits.topk(2).values.split(1, dim=1)
    is_near_tie = largest - second_largest < logits.abs().amax(dim=1, keepdim=True) * tolerance
    return torch.where(is_near_tie, largest + (largest.abs() + 1) / 1000, logits.amin(dim=1, keepdim=True) - 100)


def _pad_for_square(images: Tensor) -> Tensor:
    """Pad `images` if Square's L2 initialization, whose tiles are a fifth of the height, would index out of bounds."""
    height, width = images.shape[2:]
    tile_size, offset = height // 5, height % 5 // 2
    if (
        tile_size
        and width >= max(tile_size, 5)
        and (tile_size == 1 or min(height % tile_size, width % tile_size) >= offset)
    ):
        return images
    tile_size = math.ceil(height / 5)
    return F.pad(images, (0, max(0, max(tile_size, 5) - width), 0, 5 * tile_size - height), value=0.5)


class AutoAttackBase(Attack):
    """Runs `stages` of an official ensemble in order, each on the images on which the previous stages failed."""

    norms: ClassVar[tuple[str, ...]] = (*DENSE_NORMS, "l1")
    ensemble_version: ClassVar[str] = "standard"
    stages: ClassVar[tuple[str, ...]]
    shard_size = 250

    def get_budget(self) -> tuple[int, int]:
        """Return the iteration count of APGD and FAB, and the query count of Square."""
        return getattr(self, "iterations", 0), getattr(self, "queries", 0)

    def passes(self) -> int:
        iteration_count, query_count = self.get_budget()
        passes_by_stage = {
            "apgd-ce": iteration_count,
            "apgd-dlr": iteration_count,
            "fab": _TARGET_COUNT * iteration_count,
            "apgd-t": _TARGET_COUNT * iteration_count,
            "fab-t": 2 * _TARGET_COUNT * iteration_count,
        }
        return sum(passes_by_stage.get(stage, query_count) for stage in self.stages)

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Proposal:
        seed = int(torch.randint(2**31, ()))
        points, robust_rows = batch.images.clone(), torch.arange(len(batch), device=batch.images.device)
        notes: list[str] = []
        warnings: list[str] = []
        for stage in self.stages:
            success_count, pending_rows = 0, robust_rows
            for model_variant in _list_precisions(model, stage):
                if not len(pending_rows):
                    break
                with _capture_warnings() as messages:
                    candidates, is_claimed = self._run_stage(stage, model_variant, batch[pending_rows], threat, seed)
                warnings += messages
                is_confirmed = is_claimed.clone()
                # In the `rand` ensemble, a further random draw would confirm nothing.
                if is_claimed.any() and not (self.ensemble_version == "rand" and model.is_stochastic):
                    claimed_labels = batch.labels[pending_rows[is_claimed]]
                    is_confirmed[is_claimed] = ~model.check_correct(candidates[is_claimed], claimed_labels)
                points[pending_rows[is_confirmed]] = candidates[is_confirmed]
                success_count += int(is_confirmed.sum())
                robust_rows = robust_rows[~torch.isin(robust_rows, pending_rows[is_confirmed])]
                pending_rows = pending_rows[is_claimed & ~is_confirmed]
            if stage == "square" and len(self.stages) > 1 and success_count > _SQUARE_WARNING_FRACTION * len(batch):
                # One success per shard is within the variation between seeds, so it is only a note.
                (warnings if success_count > 1 else notes).append(_SQUARE_WARNING)
        if model.classes <= _TARGET_COUNT and any(stage.endswith("-t") for stage in self.stages):
            notes.append(
                f"with {model.classes} classes, the targeted stages have {model.classes - 1} targets, "
                f"not {_TARGET_COUNT}"
            )
        warnings = list(dict.fromkeys(warnings))
        if not len(robust_rows):  # An accuracy of 0 cannot be an overestimate, so the warnings become notes.
            return Proposal(points, notes=(*notes, *warnings))
        return Proposal(points, notes=tuple(notes), doubts=tuple(warnings))

    def _run_stage(self, stage: str, model: Target, batch: Batch, threat: Threat, seed: int) -> tuple[Tensor, Tensor]:
        """Return the candidates of `stage`, and a mask of those that pyautoattack reports as misclassified."""
        from pyautoattack import AutoAttack as Ensemble

        if self.ensemble_version == "rand":  # The ensemble averages the draws itself.
            model = model.with_eot(1)
        adapter, images = AutoAttackAdapter(model, batch.images.shape[2:]), batch.images.contiguous()
        if stage == "square" and threat.norm != "linf":
            images = _pad_for_square(images)
        options = {"eps": threat.radius, "norm": threat.norm.capitalize(), "version": self.ensemble_version}
        ensemble = Ensemble(adapter, seed=seed, device=images.device, **options)
        ensemble.attacks_to_run, ensemble.verbose = [stage], False
        iteration_count, ensemble.square.n_queries = self.get_budget()
        ensemble.apgd.n_iter = ensemble.apgd_targeted.n_iter = ensemble.fab.n_iter = iteration_count
        ensemble.apgd.n_iter_orig = ensemble.apgd_targeted.n_iter_orig = iteration_count  # L1's schedule reads these.
        if self.ensemble_version == "rand":
            ensemble.apgd.eot_iter = (self.eot_draws or ensemble.apgd.eot_iter) if model.is_stochastic else 1
        for targeted_stage in (ensemble.apgd_targeted, ensemble.fab):
            targeted_stage.n_target_classes = min(targeted_stage.n_target_classes, model.classes - 1)
        trace_function, batch_size = sys.gettrace(), max(self.shard_size, model.batch_size)
        try:
            # CUDA graph capture computes gradients, which pyautoattack would report as a dynamic defense.
            if images.is_cuda:
                adapter(images[:batch_size])
            candidates, predictions = ensemble.run_standard_evaluation(images, batch.labels, batch_size=batch_size)
            candidates = adapter.remove_padding(candidates)
            if threat.is_sparse:  # pyautoattack's float32 projection can exceed the L1 radius.
                candidates = threat.project(candidates, batch.images)
            return candidates, predictions != batch.labels
        finally:
            sys.settrace(trace_function)  # pyautoattack clears it, which disables debuggers and coverage.


def _list_precisions(model: Target, stage: str) -> list[Target]:
    """Return the precision variants of `model` that `stage` runs on, from the fastest to the reference.

    Each variant retries the images on which the previous one reported a near tie, or a success that the reference
    rejects. Square accepts improvements smaller than the rounding error of 16-bit floats, so it starts in float32.
    """
    variants = [model.float32] if stage == "square" or model.float32 is model else [model, model.float32]
    return variants if model.is_stochastic else [*variants, model.reference]


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Collect pyautoattack's warnings instead of logging them, regardless of the user's logging configuration."""
    from pyautoattack import checks

    messages: list[str] = []

    def record_warning(message: str, *_: Any) -> None:
        replacements = [text for pattern, text in _WARNINGS_BY_PATTERN.items() if pattern in message]
        messages.extend(replacements or [f"AutoAttack warns: {message.partition(' See ')[0]}"])

    # The dynamic-defense check counts calls in a global. Without a reset, one detection would flag every later model.
    checks.funcs.update(dict.fromkeys(checks.funcs, 0))
    with patch.object(logging.getLogger("auto-attack"), "warning", record_warning):
        yield messages


class IterationBudget(AutoAttackBase):
    iterations: Count = 100
    """Number of APGD and FAB iterations per target."""


class QueryBudget(AutoAttackBase):
    queries: Count = 5000
    """Number of Square queries per image."""


class AutoAttack(QueryBudget, IterationBudget):
    """The official standard ensemble: APGD-CE, targeted APGD, targeted FAB and Square."""

    name = "autoattack"
    stages = ("apgd-ce", "apgd-t", "fab-t", "square")


class AutoAttackPlus(QueryBudget, IterationBudget):
    """The official `plus` ensemble: the standard stages, untargeted APGD-DLR and FAB, and five restarts."""

    name = "autoattack-plus"
    norms = DENSE_NORMS
    ensemble_version = "plus"
    stages = ("apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t")

    def passes(self) -> int:
        return super().passes() + (_PLUS_RESTART_COUNT - 1) * (2 + 3 * _TARGET_COUNT) * self.iterations


class AutoAttackRand(IterationBudget):
    """The official `rand` ensemble for stochastic models: APGD-CE and APGD-DLR on gradients averaged over 20 draws."""

    name = "autoattack-rand"
    norms = DENSE_NORMS
    ensemble_version = "rand"
    stages = ("apgd-ce", "apgd-dlr")

    def passes(self) -> int:
        return super().passes() * (self.eot_draws or _RAND_DRAW_COUNT)


class ApgdCe(IterationBudget):
    """AutoAttack's first stage: APGD on the cross-entropy."""

    name = "apgd-ce"
    stages = ("apgd-ce",)


class ApgdTargeted(IterationBudget):
    """AutoAttack's second stage: APGD on the targeted DLR loss."""

    name = "apgd-t"
    stages = ("apgd-t",)


class FabTargeted(IterationBudget):
    """AutoAttack's third stage: targeted FAB."""

    name = "fab-t"
    stages = ("fab-t",)


class Square(QueryBudget):
    """AutoAttack's last stage: a black-box random search that uses only the logits (Andriushchenko et al., 2020)."""

    name = "square"
    stages = ("square",)
    role: ClassVar[Role] = "black-box"
    trusts_gradients = False
