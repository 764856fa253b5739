"""Augmentations of whole batches on the device. None causes a host synchronization, so all can be captured."""

from epsbench.training.augmentation.pipeline import Augmenter, check_augmentation

__all__ = ["Augmenter", "check_augmentation"]
