"""Successive halving over (image, target class) trials.

A trial's margin is its target logit minus the true-class logit, and its gain is the increase of that margin over the
clean image. Its relative gap is the margin that it still needs, as a fraction of its gain. A trial enters the next
stage if that gap is within the stage's threshold. Pruning is reversible: the gains in a stage calibrate its threshold,
and if that grows, the stage runs again for the trials that now qualify.

Arrays of trials have the shape (target rank, image), and are kept on the host.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from epsbench.core.attack import Target, compute_class_margins
from epsbench.core.batch import Batch
from epsbench.core.threats import Threat
from epsbench_attacks.race.ascent import UNTARGETED, StageSearch, Trials, compute_trial_loss
from epsbench_attacks.race.calibration import Calibration
from epsbench_attacks.race.stages import SPARSE_TUNING, TUNING, Stage, Tuning
from epsbench_attacks.search import copy_to_device, get_rounding_tolerance, run_search

DEFAULT_TARGET_COUNT = 9
"""AutoAttack's number of targets. It also bounds the targets that share a forward pass, and so their memory."""


class SearchEngine:
    """Attacks the images of `batch`, each at its own radius, with up to `target_count` trials."""

    def __init__(
        self, model: Target, batch: Batch, threat: Threat, target_count: int, tuning: Tuning | None = None
    ) -> None:
        self.model, self.batch, self.threat = model, batch, threat
        self.tuning = tuning or (SPARSE_TUNING if threat.is_sparse else TUNING)
        margins, targets = compute_class_margins(model.exact(batch.images), batch.labels).sort(descending=True)
        rank_count = min(target_count, model.classes - 1)
        if model.classes - 1 > target_count >= DEFAULT_TARGET_COUNT:  # One more trial covers the other classes.
            margins[:, rank_count], targets[:, rank_count] = margins.logsumexp(dim=1), UNTARGETED
            rank_count += 1
        self.clean_margins, host_targets = torch.stack([margins, targets])[..., :rank_count].mT.cpu().numpy()
        self.targets = host_targets.astype(np.int64)
        self.best_points = batch.images.clone()
        """Each image's adversarial example, or else its point with the highest margin."""
        self.calibration: Calibration | None = None
        self.reset_search(np.full(len(batch), threat.radius))

    def reset_search(self, radii: np.ndarray) -> None:
        """Clear all results, and set each image's radius. Images with radius 0 are not attacked."""
        self.radii = radii.astype(np.float32)
        self.is_adversarial = np.zeros(len(radii), dtype=bool)
        self._best_margins = np.full(len(radii), -np.inf)

    @property
    def is_active(self) -> np.ndarray:
        """A mask of the images that have a positive radius and no adversarial example yet."""
        return ~self.is_adversarial & (self.radii > 0)

    def add_examples(self, image_indices: np.ndarray, points: Tensor) -> None:
        """Store the verified adversarial examples `points` that another attack has found."""
        self._keep_best_points(image_indices, np.full(len(image_indices), np.inf), points)

    def sort_by_clean_margin(self, image_indices: np.ndarray) -> np.ndarray:
        """Return `image_indices`, starting with the images that are nearest the decision boundary."""
        return image_indices[np.argsort(-self.clean_margins[0, image_indices], kind="stable")]

    def run_first_targets(self, stage: Stage) -> np.ndarray:
        """Run `stage` on the first target of each active image, and return the margins that those trials reach."""
        restart_counts = np.zeros(self.targets.shape, dtype=int)
        restart_counts[0] = self.is_active
        return self.run_stage(stage, restart_counts)[0]

    def run_stage(self, stage: Stage, restart_counts: np.ndarray) -> np.ndarray:
        """Run `stage` `restart_counts` times on each trial, and return the highest margin of each trial that ran."""
        trial_indices = np.repeat(np.arange(restart_counts.size), restart_counts.ravel())
        image_indices = trial_indices % len(self.batch)
        trials = Trials(image_indices, self.targets.ravel()[trial_indices], self.radii[image_indices])
        start_points = self.best_points.clone() if stage.starts_from_best else None
        search = StageSearch.from_stage(stage, self.tuning, self.batch, self.threat, trials, start_points)
        row_margins = np.empty(len(trial_indices))
        for result in run_search(self._get_model(stage), search):
            row_margins[result.rows] = result.losses
            # An unverified margin counts as at most 0, so that only an adversarial example has an infinite score.
            scores = np.where(result.is_adversarial, np.inf, np.minimum(result.margins, 0))
            self._keep_best_points(image_indices[result.rows], scores, result.points)
        margins = np.full(restart_counts.size, -np.inf)
        np.maximum.at(margins, trial_indices, row_margins)
        return margins.reshape(restart_counts.shape)

    def run_stages(self, restart_count: int, caution: float) -> None:
        """Run the probe and the screening stages, and the refinement stages unless `restart_count` is 0.

        `caution` multiplies every threshold and `top_k`.
        """
        stages = (*self.tuning.screening, *(self.tuning.refinement if restart_count else ()))
        # margins[i] is each trial's margin on entering stage i, or NaN if it has not run the stages before that.
        margins = np.full((len(stages) + 1, *self.targets.shape), np.nan)
        margins[0, 0] = self.run_first_targets(self.tuning.probe)
        is_pilot = np.zeros(self.targets.shape, dtype=bool)
        if self.calibration is None:
            self.calibration = self._create_calibration(stages, margins[0, 0])
            # A low-ranked class can have a high local maximum that the probe's gradient does not predict.
            active_trials = np.flatnonzero(np.broadcast_to(self.is_active, is_pilot.shape))
            is_pilot.flat[active_trials[:: max(1, len(active_trials) // self.tuning.pilot_count)]] = True
        margins[0, 1:] = self._predict_margins()
        while promotion := self._select_trials(self.calibration, margins, is_pilot, restart_count, caution):
            index, restart_counts = promotion
            new_margins = self._run_while_productive(stages[index], restart_counts)
            # A prediction, or a margin in bfloat16, can be too high, so it is replaced.
            if index and self._get_model(stages[index - 1]).exact is self._get_model(stages[index - 1]):
                new_margins = np.maximum(new_margins, margins[index])
            np.copyto(margins[index + 1], new_margins, where=restart_counts > 0)

    def _run_while_productive(self, stage: Stage, restart_counts: np.ndarray) -> np.ndarray:
        """Run `stage` like `run_stage`. Repeat a stage with restarts for as long as they often succeed."""
        margins = self.run_stage(stage, restart_counts)
        while stage.has_restarts:
            success_rate = self.is_adversarial[restart_counts.any(axis=0)].mean()
            restart_counts = restart_counts * self.is_active
            if success_rate < self.tuning.min_success_rate or not restart_counts.any():
                break
            margins = np.maximum(margins, self.run_stage(stage, restart_counts))
        return margins

    def _get_model(self, stage: Stage) -> Target:
        return self.model.exact if stage.is_exact else self.model

    def _create_calibration(self, stages: Sequence[Stage], first_margins: np.ndarray) -> Calibration:
        has_run = self.radii > 0
        radii, gains = self.radii[has_run], (first_margins - self.clean_margins[0])[has_run]
        typical_gain = np.median(np.nan_to_num(gains, neginf=0) / radii) * radii.mean()
        return Calibration(self.tuning, stages, float(radii.mean()), typical_gain, np.zeros(len(stages)))

    def _predict_margins(self) -> np.ndarray:
        """Return the first-order prediction of the probe's margin for the other targets of each active image.

        The targets of an image share one forward pass.
        """
        images = np.flatnonzero(self.is_active)
        predictions = np.full(self.targets[1:].shape, np.nan)
        if not (len(images) and len(predictions)):
            return predictions
        stage, trials = self.tuning.probe, Trials(images, self.targets[0, images], self.radii[images])
        search = StageSearch.from_stage(stage, self.tuning, self.batch, self.threat, trials, None)
        model, chunks = self._get_model(stage), []
        for start in range(0, len(images), model.batch_size):
            rows = np.arange(start, min(start + model.batch_size, len(images)))
            state = search.create_state(rows)
            points, labels, columns = state["points"], state["labels"], []
            all_targets = copy_to_device(self.targets[1:, images[rows]].T, points.device)
            for targets in all_targets.split(DEFAULT_TARGET_COUNT, dim=1):
                logits, gradients = model.gradients(points, compute_trial_loss, labels, targets)
                error = logits.abs().amax(dim=1) * get_rounding_tolerance(model)
                for target, gradient in zip(targets.T, gradients.nan_to_num_(0, 0, 0).unbind(dim=1), strict=True):
                    step = search.take_step(state, gradient.clone(), 0)["iterates"].sub_(points)
                    columns.append(
                        compute_trial_loss(logits, labels, target) + error + step.mul_(gradient).sum((1, 2, 3))
                    )
            chunks.append(torch.stack(columns))
        predictions[:, images] = torch.cat(chunks, dim=1).nan_to_num(-torch.inf).cpu().numpy()
        return predictions

    def _select_trials(
        self, calibration: Calibration, margins: np.ndarray, is_pilot: np.ndarray, restart_count: int, caution: float
    ) -> tuple[int, np.ndarray] | None:
        """Return the index of the first stage for which more trials qualify, and each trial's number of restarts."""
        gains = margins - self.clean_margins
        scales = calibration.compute_gain_scales(gains, self.radii)
        # A trial without any gain provides no evidence, so it is not pruned.
        gaps = np.where(gains <= 0, 0, -margins / scales)
        remaining_gains = []
        for index in range(len(calibration.stages)):
            # A trial that succeeded has stopped early, but its gain until then is still a lower bound.
            samples = (np.fmax.reduce(margins[index + 1 :]) - margins[index]) / scales[index]
            remaining_gains.append(np.maximum(samples[np.isfinite(samples)], 0))
        thresholds = calibration.estimate_thresholds(remaining_gains)
        for index, stage in enumerate(calibration.stages):
            threshold = caution * thresholds[index]
            qualifies = gaps[index] <= threshold
            if stage.top_k:
                ranks = np.argsort(np.argsort(-margins[index], axis=0, kind="stable"), axis=0)
                qualifies &= ranks < math.ceil(caution * stage.top_k)
            if not index:
                qualifies |= is_pilot
            qualifies &= self.is_active & np.isnan(margins[index + 1])
            if qualifies.any():
                calibration.thresholds[index] = thresholds[index]
                restart_numbers = range(2, restart_count + 1) if stage.has_restarts else ()
                return index, qualifies * (1 + sum(gaps[index] <= threshold / number for number in restart_numbers))
        return None

    def _keep_best_points(self, image_indices: np.ndarray, scores: np.ndarray, points: Tensor) -> None:
        """Store each of `points` whose score is the highest so far for its image. The earlier row wins a tie."""
        order = np.argsort(-scores, kind="stable")
        images, first_positions = np.unique(image_indices[order], return_index=True)
        rows = order[first_positions]
        is_better = scores[rows] > self._best_margins[images]
        images, rows = images[is_better], rows[is_better]
        self._best_margins[images] = scores[rows]
        self.best_points[copy_to_device(images, points.device)] = points[copy_to_device(rows, points.device)]
        self.is_adversarial[images] = scores[rows] == np.inf
