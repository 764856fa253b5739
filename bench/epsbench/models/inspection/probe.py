"""Measures a model's accuracy and BatchNorm deviations on clean images, under its own or another normalization."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from epsbench.core.attack import is_correct
from epsbench.core.batch import Batch
from epsbench.models.inspection.batchnorm_statistics import (
    Deviation,
    list_trained_batchnorms,
    measure_deviations,
    split_batches,
)
from epsbench.models.inspection.normalization import Normalization
from epsbench.runtime.reference import ReferenceModel

# A layer whose deviation is below this threshold receives the input distribution that it was trained on.
MATCHING_DEVIATION = 0.3


class ModelProbe:
    """Runs `model` on `batch`.

    epsbench adds `applied_normalization` to the model, and the user's code applies `own_normalization`.
    """

    def __init__(
        self,
        model: ReferenceModel,
        batch: Batch,
        applied_normalization: Normalization | None,
        own_normalization: Normalization | None,
    ) -> None:
        self.model, self.batch = model, batch
        self.applied_normalization, self.own_normalization = applied_normalization, own_normalization
        self.batchnorms = list_trained_batchnorms(model)

    @property
    def deviations(self) -> list[Deviation]:
        return self._measurements[0]

    @property
    def max_deviation(self) -> float:
        return max(deviation.total for deviation in self.deviations)

    @property
    def correct_mask(self) -> Tensor:
        return self._measurements[1]

    @property
    def accuracy(self) -> float:
        return self.correct_mask.float().mean().item()

    @cached_property
    def channel_moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of each channel of the images."""
        images = self.batch.images
        mean = images.mean(dim=(2, 3)).mean(dim=0)
        root_sum_squares = torch.linalg.vector_norm(images, dim=(2, 3))
        mean_square = root_sum_squares.square().mean(dim=0) / images[0, 0].numel()
        return mean, (mean_square - mean.square()).clamp_min(0).sqrt()

    @property
    def moment_images(self) -> Tensor:
        """Two 1×1 images with the batch's per-channel mean and variance, also after a per-channel affine map."""
        mean, std = self.channel_moments
        return torch.stack([mean - std, mean + std])[..., None, None]

    @cached_property
    def _measurements(self) -> tuple[list[Deviation], Tensor]:
        logits: list[Tensor] = []
        deviations = measure_deviations(
            self.batchnorms, lambda images: logits.append(self.model(images)), self.batch.images
        )
        return deviations, is_correct(torch.cat(logits), self.batch.labels)

    def measure_first_layer(self, normalization: Normalization) -> Deviation:
        """Return the first BatchNorm layer's deviation under `normalization`, or infinity if the model rejects it."""
        with _suppress_rejection():
            run_model = partial(self._compute_logits, normalization)
            return measure_deviations(self.batchnorms, run_model, self.batch.images, should_stop_early=True)[0]
        return Deviation(math.inf, math.inf)

    @torch.no_grad()
    def compute_correct_mask(self, normalization: Normalization | None = None) -> Tensor:
        """Return which images are classified correctly under `normalization`; all False if the model rejects it."""
        with _suppress_rejection():
            logits = [self._compute_logits(normalization, images) for images in split_batches(self.batch.images)]
            return is_correct(torch.cat(logits), self.batch.labels)
        return torch.zeros_like(self.batch.labels, dtype=torch.bool)

    def _compute_logits(self, normalization: Normalization | None, images: Tensor) -> Tensor:
        """Run the model so that its first layer receives `images` under `normalization` alone, if one is given."""
        if normalization:
            images = normalization.normalize_images(images)
            for existing in filter(None, (self.own_normalization, self.applied_normalization)):
                images = existing.denormalize_inputs(images)
        return self.model(images)


def is_significant_gain(correct_mask: Tensor, baseline_mask: Tensor) -> bool:
    """Return whether accuracy rises by 10 percentage points and by more than 3 standard errors of a paired test."""
    gain = (correct_mask.sum() - baseline_mask.sum()).item()
    disagreement_count = (correct_mask != baseline_mask).sum().item()
    return gain >= 0.1 * len(correct_mask) and gain > 3 * disagreement_count**0.5


@contextmanager
def _suppress_rejection() -> Iterator[None]:
    """Suppress the errors of a model that requires inputs in [0, 1], which another normalization may exceed.

    An out-of-memory error is a RuntimeError but not a rejection. It propagates, so that the loader halves the sample.
    """
    try:
        yield
    except (AssertionError, ValueError, IndexError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
