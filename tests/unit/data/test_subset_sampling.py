"""`Split.take_subset` stratifies ordered data, and takes the first images of shuffled data."""

import pytest
import torch

from epsbench.data.split import Split, TensorImages


def shuffle_labels(values, seed=0):
    return values[torch.randperm(len(values), generator=torch.Generator().manual_seed(seed))]


BALANCED_LABELS = torch.arange(10).repeat_interleave(100)
LABEL_ORDERS = {
    "two sorted blocks": torch.cat([torch.arange(10).repeat_interleave(count) for count in (80, 20)]),
    "fifty sorted blocks": torch.arange(10).repeat_interleave(2).repeat(50),
    "ten sorted blocks": torch.arange(10).repeat_interleave(10).repeat(10),
    "sorted with a few appended": torch.cat([BALANCED_LABELS[1:], BALANCED_LABELS[:1]]),
    "shuffled within two tasks": torch.cat(
        [shuffle_labels(BALANCED_LABELS[:500]), shuffle_labels(BALANCED_LABELS[500:])]
    ),
}


def take_subset(labels, subset_size):
    return Split.from_images(TensorImages(torch.zeros(len(labels), 1, 1, 1)), labels).take_subset(subset_size)


@pytest.mark.parametrize("order", LABEL_ORDERS)
def test_subset_of_ordered_data_is_stratified(order):
    assert take_subset(LABEL_ORDERS[order], 60).labels.bincount().tolist() == [6] * 10


@pytest.mark.parametrize("class_count", [2, 10, 1000])
def test_subset_of_shuffled_data_is_its_first_images(class_count):
    imbalanced = (class_count * torch.linspace(0, 0.999, 5000) ** 3).long()
    for seed in range(20):
        for subset_size in (1, 10, 500):
            assert take_subset(shuffle_labels(imbalanced, seed), subset_size).indices.tolist() == list(
                range(subset_size)
            )
