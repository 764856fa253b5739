"""Cutout (DeVries and Taylor, 2017), CutMix (Yun et al., 2019) and mixup (Zhang et al., 2018)."""

import torch
from torch import Tensor

from epsbench.core.threats import broadcast_per_image


def make_box_masks(images: Tensor, top: Tensor, left: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Return masks of shape (n, 1, height, width) for one box per image, in pixels. A box may cross the border."""
    rows = torch.arange(images.shape[2], device=images.device).view(-1, 1) - broadcast_per_image(top)
    columns = torch.arange(images.shape[3], device=images.device) - broadcast_per_image(left)
    is_box_row = (rows >= 0) & (rows < broadcast_per_image(height))
    return is_box_row & ((columns >= 0) & (columns < broadcast_per_image(width)))


def _draw_centered_boxes(images: Tensor, side_fractions: Tensor) -> Tensor:
    """Return the masks of boxes whose centers are uniform in the image, with sides of `side_fractions` of its own."""
    height, width = ((side_fractions * size).round() for size in images.shape[2:])
    center_row, center_column = (torch.rand_like(side_fractions) * size for size in images.shape[2:])
    return make_box_masks(images, (center_row - height / 2).round(), (center_column - width / 2).round(), height, width)


def apply_cutout(images: Tensor) -> Tensor:
    """Set a box with half of each side to zero."""
    return images.masked_fill(_draw_centered_boxes(images, images.new_full((len(images),), 0.5)), 0)


def mix_images(
    images: Tensor, labels: Tensor, class_count: int, uses_cutmix: bool, uses_mixup: bool
) -> tuple[Tensor, Tensor]:
    """Mix each image with a random one of the batch, at a uniform ratio, and return the images and the soft labels.

    A label's probability is the exact share of its image in the result. With both methods, each image draws one.
    """
    partners = torch.rand(len(images), device=images.device).argsort()
    ratios = torch.rand(len(images), device=images.device)
    partner_weights = broadcast_per_image(ratios)
    if uses_cutmix:
        masks = _draw_centered_boxes(images, ratios.sqrt()).float()
        partner_weights = masks.where(torch.rand_like(partner_weights) < 0.5, partner_weights) if uses_mixup else masks
    one_hot = (labels[:, None] == torch.arange(class_count, device=labels.device)).float()
    soft_labels = one_hot.lerp(one_hot[partners], partner_weights.mean(dim=(1, 2, 3))[:, None])
    return images.lerp(images[partners], partner_weights), soft_labels
