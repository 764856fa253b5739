"""Adversarial training as an outer loss and an inner search (Madry et al., 2018).

    min over the weights of  mean L(x̃, y),  where the search finds x̃ near the image x by gradient ascent

Every loss here can be combined with every search of `epsbench_defenses.searches`. p(x) is the softmax of
`clean_logits`, p(x̃) that of `logits`, and y the label. A soft label gives the expectation of a loss over y.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from epsbench.core.attack import log_odds_loss
from epsbench.core.batch import Batch
from epsbench.core.defense import Classifier, FrozenNetwork, Network, Objective, Setup
from epsbench_defenses.searches import GradientFn, HardBall


class Minimax(Objective):
    """CE(x̃), where `search` finds x̃ by ascending the same loss from a uniformly random start."""

    graph_safe = True

    def __init__(self, setup: Setup, search: HardBall, batch_statistics: bool = False) -> None:
        super().__init__(setup)
        self.search, self.uses_batch_statistics = search, batch_statistics

    def start(self, images: Tensor) -> Tensor:
        """Return the initial points of the inner search."""
        return self.threat.random_start(images)

    def ascent(self, model: FrozenNetwork, batch: Batch) -> GradientFn:
        return lambda points: model.gradient(points, compute_search_losses, batch.labels)[1]

    def make_search_loss_gradient(self, model: FrozenNetwork, batch: Batch) -> GradientFn:
        """Return `ascent` with the loss's true gradient magnitude, for a search that subtracts a cost's gradient.

        The log-odds gradient has the cross-entropy's direction, but is larger by 1 / (1 − p_y).
        """
        if type(self).ascent is not Minimax.ascent:
            return self.ascent(model, batch)
        return lambda points: model.gradient(points, partial(F.cross_entropy, reduction="none"), batch.labels)[1]

    def perturb(self, net: Network, batch: Batch) -> Tensor:
        compute_gradient = self.ascent(net.frozen(self.uses_batch_statistics), batch)
        return self.search(compute_gradient, self.start(batch.images), batch.images)

    def update(self, batch: Batch, inputs: Tensor, losses: Tensor) -> None:
        self.search.update(batch.images, inputs)

    def metrics(self) -> dict[str, Tensor]:
        return self.search.metrics()


class Regularized(Minimax):
    """The base class of losses with a regularizer, weighted by `beta`, that compares the logits of x̃ and x."""

    def __init__(self, setup: Setup, search: HardBall, batch_statistics: bool, beta: float) -> None:
        super().__init__(setup, search, batch_statistics)
        self.beta = beta

    def start(self, images: Tensor) -> Tensor:
        # The divergence's gradient is zero at the clean image, so the search starts from small Gaussian noise.
        return self.threat.project(torch.randn_like(images).mul_(0.001).add_(images), images)

    def compute_logit_losses(self, logits: Tensor, clean_logits: Tensor, labels: Tensor) -> Tensor:
        """Return one loss per example, from the `logits` of x̃ and the `clean_logits` of x."""
        raise NotImplementedError

    def losses(self, net: Classifier, batch: Batch, inputs: Tensor) -> Tensor:
        clean_logits = net(batch.images)
        return self.compute_logit_losses(net(inputs), clean_logits, batch.labels)

    def ascent(self, model: FrozenNetwork, batch: Batch) -> GradientFn:
        with torch.no_grad():
            clean_logits = model(batch.images)
        return lambda points: model.gradient(points, self.compute_logit_losses, clean_logits, batch.labels)[1]


class TradesLoss(Regularized):
    """The TRADES loss CE(x) + β KL(p(x) ‖ p(x̃)) (Zhang et al., 2019)."""

    def compute_logit_losses(self, logits: Tensor, clean_logits: Tensor, labels: Tensor) -> Tensor:
        return self.cross_entropy(clean_logits, labels) + self.beta * compute_kl_divergence(logits, clean_logits)


class WholeMartLoss(Regularized):
    """The MART loss (Wang et al., 2020), with an inner search that ascends all of its terms."""

    def compute_logit_losses(self, logits: Tensor, clean_logits: Tensor, labels: Tensor) -> Tensor:
        return self.cross_entropy(logits, labels) + compute_mart_terms(logits, clean_logits, labels, self.beta)


class MartLoss(WholeMartLoss):
    """The MART loss with its authors' inner search, which ascends only the cross-entropy."""

    ascent = Minimax.ascent


def compute_search_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return a loss whose gradient has the cross-entropy's direction. For class indices, it does not underflow."""
    return F.cross_entropy(logits, labels, reduction="none") if labels.ndim > 1 else log_odds_loss(logits, labels)


def convert_to_probabilities(labels: Tensor, logits: Tensor) -> Tensor:
    """Return class indices as one-hot rows with the shape of `logits`, and soft `labels` unchanged."""
    return labels if labels.ndim > 1 else torch.zeros_like(logits).scatter_(1, labels[:, None], 1)


def compute_kl_divergence(logits: Tensor, clean_logits: Tensor) -> Tensor:
    """Return KL(p(x) ‖ p(x̃)). Log-softmax keeps the gradient finite where a probability underflows to 0."""
    clean_log_probabilities = clean_logits.log_softmax(dim=1)
    return (clean_log_probabilities.exp() * (clean_log_probabilities - logits.log_softmax(dim=1))).sum(dim=1)


def compute_mart_terms(logits: Tensor, clean_logits: Tensor, labels: Tensor, beta: float) -> Tensor:
    """Return the terms that MART adds to CE(x̃): −log(1 − max_{k≠y} p_k(x̃)) + β (1 − p_y(x)) KL(p(x) ‖ p(x̃)).

    The constants slightly above 1 are the authors' guards for numerical stability.
    """
    label_weights, (first, second) = convert_to_probabilities(labels, logits), logits.softmax(dim=1).topk(2).values.T
    top_class_weight = label_weights.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0]
    margin_term = -top_class_weight * torch.log(1.0001 - second) - (1 - top_class_weight) * torch.log(1.0001 - first)
    label_probability = (label_weights * clean_logits.softmax(dim=1)).sum(dim=1)
    return margin_term + beta * (1.0000001 - label_probability) * compute_kl_divergence(logits, clean_logits)
