"""Selects a stratified subset of a data set whose image order is correlated with the class."""

import torch
from torch import Tensor

_RANDOM_SAMPLE_COUNT = 30


def select_stratified_rows(labels: Tensor, subset_size: int) -> Tensor | None:
    """Return `subset_size` ascending row indices stratified by class, or None if the first rows are representative."""
    evenly_spaced = torch.arange(subset_size) * len(labels) // subset_size
    # A run is a maximal sequence of equal labels. Sorted labels have one run per class.
    run_count = len(labels.unique_consecutive())
    if run_count == len(labels.unique()) <= len(labels) / 2:
        return evenly_spaced
    class_fractions = labels.bincount() / len(labels)
    # Shuffled labels have about this many runs.
    expected_run_count = len(labels) * (1 - class_fractions.square().sum().item())
    is_grouped = expected_run_count >= 16 and run_count < expected_run_count / 2
    if not (is_grouped or _is_prefix_skewed(labels, class_fractions, subset_size)):
        return None
    return labels.argsort(stable=True)[evenly_spaced].sort().values


def _is_prefix_skewed(labels: Tensor, class_fractions: Tensor, subset_size: int) -> bool:
    """Return whether the first `subset_size` labels diverge from `class_fractions` far more than random samples do."""

    def compute_kl_divergence(sample: Tensor) -> Tensor:
        sample_fractions = sample.bincount(minlength=len(class_fractions)) / subset_size
        return sample_fractions.xlogy(sample_fractions / class_fractions.clamp_min(1e-12)).sum()

    generator = torch.Generator().manual_seed(0)
    samples = labels[torch.randint(len(labels), (_RANDOM_SAMPLE_COUNT, subset_size), generator=generator)]
    divergences = torch.stack([compute_kl_divergence(sample) for sample in samples])
    # The KL divergence times `subset_size` is half a G statistic. The minimum margin of 10 / `subset_size` prevents
    # false positives when there are few classes.
    margin = max(5 * divergences.std().item(), 10 / subset_size)
    return bool(compute_kl_divergence(labels[:subset_size]) > divergences.mean() + margin)
