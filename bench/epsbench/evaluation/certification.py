"""Certified L2 robustness by randomized smoothing: CERTIFY of Cohen, Rosenfeld and Kolter (2019).

The smoothed classifier predicts the class that the model returns most often under the noise N(0, σ²I). If that class
has a probability of at least p > 1/2, the prediction is constant within the radius σ Φ⁻¹(p). A first sample selects
the class, and a second gives p as a one-sided Clopper-Pearson bound. The noisy images are not clipped.
"""

from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from scipy import special
from torch import Tensor

from epsbench.core.records import Outcome
from epsbench.core.roles import Role
from epsbench.core.settings import Count, Number, Positive
from epsbench.core.threats import Threat
from epsbench.data.split import Split
from epsbench.evaluation.direct import DirectEvaluation
from epsbench.evaluation.evaluator import BATCH_DEPENDENCE_WARNING
from epsbench.runtime.cost import CostMeter
from epsbench.runtime.optimized import OptimizedModel

_RADIUS_DECIMALS = 6


class Certify(DirectEvaluation):
    """A lower bound on the L2 robust accuracy of the smoothed model, by randomized smoothing (Cohen et al., 2019)."""

    name = "certify"
    role: ClassVar[Role] = "certificate"
    norms = ("l2",)
    shard_size = 50

    sigma: Positive = 0.25
    """Standard deviation of the noise. Train the model with the same, as the defense `gaussian` does."""
    sample_count: Annotated[Count, Field(le=10**9)] = 10_000
    """Number of noisy copies per image that bound the class's probability. Cohen et al. use 100,000."""
    selection_count: Count = 100
    """Number of noisy copies per image that select the class."""
    alpha: Annotated[Number, Field(gt=0, lt=1)] = 0.001
    """Largest probability that an image's certificate is wrong."""

    def passes(self) -> int:
        return self.selection_count + self.sample_count

    def compute_radii(self, vote_counts: np.ndarray) -> np.ndarray:
        """Return the radius that each of `vote_counts` certifies. It is not positive for an abstention."""
        counts = np.maximum(vote_counts, 1)
        probabilities = special.betaincinv(counts, self.sample_count - counts + 1, self.alpha)
        radii = np.where(vote_counts > 0, self.sigma * special.ndtri(probabilities), 0)
        return np.floor(radii * 10**_RADIUS_DECIMALS) / 10**_RADIUS_DECIMALS

    @torch.no_grad()
    def evaluate_images(self, model: OptimizedModel, images: Split, threat: Threat, device: torch.device) -> Outcome:
        meter, batch = CostMeter(model.state.passes, device), images.load_batch(device)
        classifier = model.float32.with_eot(1)
        selected = self._count_votes(classifier, batch.images, self.selection_count).argmax(dim=1)
        # An image whose selected class is wrong has no certificate, whatever the second sample shows.
        rows = (selected == batch.labels).nonzero()[:, 0]
        votes = self._count_votes(classifier, batch.images[rows], self.sample_count)
        vote_counts = torch.zeros_like(batch.labels).index_put_(
            (rows,), votes.gather(1, batch.labels[rows, None])[:, 0]
        )
        radii = self.compute_radii(vote_counts.cpu().numpy()).clip(min=0)
        max_radius = self.compute_radii(np.array(self.sample_count)).item()
        notes = [f"sigma and sample_count can certify no radius above {max_radius:.3g}"]
        return Outcome(
            indices=batch.indices.tolist(),
            withstood=(radii > threat.radius).astype(int).tolist(),
            certified_radii=radii.tolist(),
            notes=notes if max_radius <= threat.radius else [],
            doubts=[BATCH_DEPENDENCE_WARNING] if model.reference_model.is_batch_dependent else [],
            cost=meter.get_cost(),
        )

    def _count_votes(self, model: OptimizedModel, images: Tensor, sample_count: int) -> Tensor:
        """Return how often `model` predicts each class on `sample_count` noisy copies of each of `images`."""
        votes = torch.zeros(len(images), model.classes, dtype=torch.long, device=images.device)
        total_count = len(images) * sample_count
        for start in range(0, total_count, batch_size := model.batch_size):
            rows = torch.arange(start, min(start + batch_size, total_count), device=images.device) // sample_count
            noisy_images = images.index_select(0, rows)
            scores, classes = model(noisy_images.add_(torch.randn_like(noisy_images), alpha=self.sigma)).max(dim=1)
            votes.view(-1).scatter_add_(0, rows * model.classes + classes, scores.isfinite().long())
        return votes
