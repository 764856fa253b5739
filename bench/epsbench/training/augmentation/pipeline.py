"""Applies a recipe's augmentations in a fixed order: the crop and flip or IDBH, then cutout, then mixing."""

from dataclasses import replace

import torch
from torch import Tensor

from epsbench.core.batch import Batch, gather_pixels
from epsbench.core.errors import InputError
from epsbench.core.recipe import Recipe
from epsbench.data.split import convert_to_float
from epsbench.training.augmentation.crop import RandomCrop
from epsbench.training.augmentation.idbh import apply_idbh
from epsbench.training.augmentation.regions import apply_cutout, mix_images

_IDBH_ERASING_PROBABILITIES = {"idbh": 0.5, "idbh-strong": 1.0}


def check_augmentation(recipe: Recipe, shape: tuple[int, int, int]) -> None:
    """Raise InputError if `recipe` cannot augment images of `shape` (channels, height, width)."""
    if recipe.crop >= min(shape[1:]):
        raise InputError(f"recipe.crop={recipe.crop} must be less than min(height, width)={min(shape[1:])}")
    if _IDBH_ERASING_PROBABILITIES.keys() & recipe.augmentation and shape[0] not in (1, 3):
        raise InputError(f"the IDBH augmentation needs gray or RGB images, but these have {shape[0]} channels")


class Augmenter:
    def __init__(self, recipe: Recipe, shape: tuple[int, int, int], class_count: int, device: torch.device) -> None:
        self.recipe, self.class_count = recipe, class_count
        self.crop = RandomCrop(recipe, shape, device) if recipe.crop or recipe.flip else None

    def __call__(self, pixels: Tensor, labels: Tensor, indices: Tensor) -> Batch:
        """Return a float32 batch in which each image of `pixels` (uint8 or float) has its own random augmentation."""
        names, pixel_indices = self.recipe.augmentation, None
        if idbh_names := _IDBH_ERASING_PROBABILITIES.keys() & names:
            images, pixel_indices = apply_idbh(pixels, self.recipe.flip, _IDBH_ERASING_PROBABILITIES[idbh_names.pop()])
        elif self.crop:
            pixel_indices = self.crop.draw_pixel_indices(len(pixels))
            images = convert_to_float(gather_pixels(pixels, pixel_indices))
        else:
            images = convert_to_float(pixels)
        batch = Batch(apply_cutout(images) if "cutout" in names else images, labels, indices, pixel_indices)
        if not self.recipe.mixes_images:
            return batch
        images, labels = mix_images(batch.images, labels, self.class_count, "cutmix" in names, "mixup" in names)
        return replace(batch, images=images, labels=labels)
