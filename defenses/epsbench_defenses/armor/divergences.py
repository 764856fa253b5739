"""Divergences D(w) of n weights from the uniform distribution, and the solutions of  max_w Σ wᵢ aᵢ − μ D(w).

aᵢ is the value of example i, μ is the multiplier on the divergence, and ρ is the multiplier of Σ wᵢ = 1.

For each divergence, the optimal weights are a function of one parameter, the *gap*: μ for KL, and |ρ − max a| for the
others. As the gap grows, the weights approach uniform and μ increases. All methods accept a batch of problems along
the leading axes. To preserve float64 precision, they work with `shifted_values`, which is a − max a, and with
logarithms.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

LOG_GAP_BOUNDS = (-120.0, 40.0)


class Divergence(ABC):
    @abstractmethod
    def __call__(self, weights: Tensor) -> Tensor:
        """Return D(`weights`)."""

    @abstractmethod
    def compute_weights(self, shifted_values: Tensor, log_gap: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights at `log_gap`, and the log μ for which they are optimal."""

    @abstractmethod
    def compute_shifted_rho(self, shifted_values: Tensor, log_gap: Tensor) -> Tensor:
        """Return ρ − max a at `log_gap`."""

    def find_log_gap(self, shifted_values: Tensor, log_mu: Tensor) -> Tensor:
        """Return the log gap whose weights are optimal for `log_mu`."""

        def is_above_root(log_gaps: Tensor) -> Tensor:
            return self.compute_weights(shifted_values[..., None, :], log_gaps)[1] >= log_mu[..., None]

        low, high = (torch.full_like(log_mu, bound) for bound in LOG_GAP_BOUNDS)
        return bracket_root(is_above_root, low, high, section_count=4, iteration_count=24)[..., 1]


@dataclass(frozen=True)
class KL(Divergence):
    """D(w) = Σ wᵢ log(n wᵢ), with w = softmax(a / μ)."""

    def __call__(self, weights: Tensor) -> Tensor:
        return torch.xlogy(weights, weights * weights.shape[-1]).sum(dim=-1)

    def compute_weights(self, shifted_values: Tensor, log_gap: Tensor) -> tuple[Tensor, Tensor]:
        return (shifted_values / log_gap.exp()[..., None]).softmax(dim=-1), log_gap

    def compute_shifted_rho(self, shifted_values: Tensor, log_gap: Tensor) -> Tensor:
        mu = log_gap.exp()
        return mu * (_compute_log_mean_exp(shifted_values / mu[..., None]) - 1)

    def find_log_gap(self, shifted_values: Tensor, log_mu: Tensor) -> Tensor:
        return log_mu


@dataclass(frozen=True)
class ParametricDivergence(Divergence):
    order: float
    """The order α, which must be greater than 1."""

    def __post_init__(self) -> None:
        if not self.order > 1:
            raise ValueError(f"order={self.order} must be greater than 1")


class Alpha(ParametricDivergence):
    """D(w) = (mean (n w)^α − 1) / (α (α − 1)), with n wᵢ = ((α − 1)(aᵢ − ρ)₊ / μ)^(1 / (α − 1))."""

    def __call__(self, weights: Tensor) -> Tensor:
        return ((weights * weights.shape[-1]).pow(self.order).mean(dim=-1) - 1) / (self.order * (self.order - 1))

    def compute_weights(self, shifted_values: Tensor, log_gap: Tensor) -> tuple[Tensor, Tensor]:
        logits = (shifted_values / log_gap.exp()[..., None]).clamp_min(-1).log1p() / (self.order - 1)
        log_mu = math.log(self.order - 1) + log_gap + (self.order - 1) * _compute_log_mean_exp(logits)
        return logits.softmax(dim=-1), log_mu

    def compute_shifted_rho(self, shifted_values: Tensor, log_gap: Tensor) -> Tensor:
        return -log_gap.exp()

    def compute_unnormalized_weights(self, values: Tensor, mu: Tensor, rho: Tensor) -> Tensor:
        """Return the weights for a = `values` at any `rho`. They sum to 1 only at the optimal `rho`."""
        return ((self.order - 1) * (values - rho).clamp_min(0) / mu) ** (1 / (self.order - 1)) / values.shape[-1]


class Renyi(ParametricDivergence):
    """D(w) = log mean (n w)^(1 − α) / (α (α − 1)), with wᵢ ∝ (ρ − aᵢ)^(−1 / α)."""

    def __call__(self, weights: Tensor) -> Tensor:
        log_ratios = (weights * weights.shape[-1]).log()
        return _compute_log_mean_exp((1 - self.order) * log_ratios) / (self.order * (self.order - 1))

    def compute_weights(self, shifted_values: Tensor, log_gap: Tensor) -> tuple[Tensor, Tensor]:
        distances_to_rho = log_gap.exp()[..., None] - shifted_values
        weights = (distances_to_rho.log() / -self.order).softmax(dim=-1)
        return weights, (self.order * (weights * distances_to_rho).sum(dim=-1)).log()

    def compute_shifted_rho(self, shifted_values: Tensor, log_gap: Tensor) -> Tensor:
        return log_gap.exp()


def _compute_log_mean_exp(values: Tensor) -> Tensor:
    return values.logsumexp(dim=-1) - math.log(values.shape[-1])


def bracket_root(
    predicate: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, section_count: int, iteration_count: int
) -> Tensor:
    """Narrow [`low`, `high`] around the point where the monotone `predicate` changes from false to true.

    Each iteration divides the interval into `section_count` sections and keeps one. `predicate` receives the section
    boundaries along a new last axis. The result holds the final interval's two endpoints along that axis.
    The search does not synchronize with the host.
    """
    boundary_indices = torch.arange(1, section_count, dtype=low.dtype, device=low.device)
    width = high - low
    for _ in range(iteration_count):
        width = width / section_count
        boundaries = low[..., None] + width[..., None] * boundary_indices
        low = low + width * (~predicate(boundaries)).sum(dim=-1)
    return torch.stack([low, low + width], dim=-1)
