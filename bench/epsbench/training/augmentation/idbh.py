"""A batched form of the IDBH policy (Li and Spratling, 2023): a flip, a crop-shift, one of eight operations, erasing.

Each operation gets a random eighth of the batch, so that all shapes are fixed. Geometry is a map of pixel indices with
nearest-neighbor sampling, so stored perturbations follow it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from epsbench.core.batch import gather_pixels
from epsbench.core.threats import broadcast_per_image
from epsbench.data.split import convert_to_float
from epsbench.training.augmentation.regions import make_box_masks

_OPERATION_COUNT = 8
_MAX_REMOVED_FRACTION = 10 / 32
"""The largest total number of rows and columns that the crop-shift removes, as a fraction of the shorter side."""


def apply_idbh(pixels: Tensor, flips: bool, erasing_probability: float) -> tuple[Tensor, Tensor]:
    """Return the augmented float32 images, and each of their pixels' flat index in `pixels`."""
    # Importing torchvision takes a second, which only this policy needs.
    from torchvision.transforms.v2 import functional as transforms

    image_count, _, height, width = pixels.shape
    groups = torch.rand(image_count, device=pixels.device).argsort().tensor_split(_OPERATION_COUNT)
    pixel_indices = _draw_crop_shifts(pixels, flips)
    for rows, draw_matrices in zip(groups, (_draw_shears, _draw_rotations), strict=False):
        sources = map_pixels(draw_matrices(rows), height, width)
        pixel_indices[rows] = F.pad(pixel_indices[rows], (0, 1), value=height * width).gather(1, sources)
    images = convert_to_float(gather_pixels(pixels, pixel_indices))
    color_operations = (
        lambda group: _blend_images(group, transforms.adjust_saturation(group, 0.0), 0.1),
        lambda group: _blend_images(group, blur_images(group), 0.1),
        lambda group: _blend_images(group, torch.zeros_like(group), 0.5),
        lambda group: _blend_images(group, transforms.adjust_contrast(group, 0.0), 0.5),
        transforms.autocontrast,
        transforms.equalize,
    )
    for rows, apply_operation in zip(groups[2:], color_operations, strict=True):
        if len(rows):
            images[rows] = apply_operation(images[rows])
    return images.masked_fill_(_draw_erasing_masks(images, erasing_probability), 0), pixel_indices


def _draw_uniform(rows: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(len(rows), device=rows.device).uniform_(low, high)


def _draw_signed(rows: Tensor, low: float, high: float) -> Tensor:
    return _draw_uniform(rows, low, high).copysign(_draw_uniform(rows, -1, 1))


def _draw_integers(maxima: Tensor) -> Tensor:
    """Return one uniform integer in [0, maximum] for each of `maxima`."""
    return (_draw_uniform(maxima, 0, 1) * (maxima + 1)).long().minimum(maxima)


def _draw_crop_shifts(pixels: Tensor, flips: bool) -> Tensor:
    """Return the pixel indices of random crops, each at a random position on a background of zeros."""
    image_count, _, height, width = pixels.shape
    max_removed = torch.full((image_count,), int(_MAX_REMOVED_FRACTION * min(height, width)), device=pixels.device)
    removed_total = _draw_integers(max_removed)
    removed_rows = _draw_integers(removed_total)
    coordinates = []
    for size, removed in (height, removed_rows), (width, removed_total - removed_rows):
        positions = torch.arange(size, device=pixels.device) - _draw_integers(removed)[:, None]
        is_inside = (positions >= 0) & (positions < size - removed[:, None])
        coordinates.append((positions + _draw_integers(removed)[:, None]).where(is_inside, height * width))
    rows, columns = coordinates
    if flips:
        columns = columns.where(_draw_uniform(columns, 0, 1)[:, None] < 0.5, columns.flip(1))
    return (rows[:, :, None] * width + columns[:, None, :]).clamp_max_(height * width).flatten(1)


def _draw_shears(rows: Tensor) -> Tensor:
    shear, is_horizontal = _draw_signed(rows, 0.05, 0.15), _draw_uniform(rows, 0, 1) < 0.5
    ones = torch.ones_like(shear)
    return torch.stack([ones, shear * ~is_horizontal, shear * is_horizontal, ones], dim=1)


def _draw_rotations(rows: Tensor) -> Tensor:
    angle = _draw_signed(rows, math.radians(1), math.radians(10))
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1)


def map_pixels(matrices: Tensor, height: int, width: int) -> Tensor:
    """Return each pixel's nearest source under linear maps around the center. `matrices` are 2×2, and flattened."""
    center_row, center_column = (height - 1) / 2, (width - 1) / 2
    rows = torch.arange(height, device=matrices.device)[:, None] - center_row
    columns = torch.arange(width, device=matrices.device) - center_column
    entries = matrices.T[:, :, None, None]
    source_rows = (entries[0] * rows + entries[1] * columns + center_row).round().long()
    source_columns = (entries[2] * rows + entries[3] * columns + center_column).round().long()
    is_inside = (source_rows >= 0) & (source_rows < height) & (source_columns >= 0) & (source_columns < width)
    return (source_rows * width + source_columns).where(is_inside, height * width).flatten(1)


def _blend_images(images: Tensor, degenerate: Tensor, min_factor: float) -> Tensor:
    """Scale each image's difference from `degenerate` by a uniform factor in [`min_factor`, 1.9]."""
    return degenerate.lerp(images, broadcast_per_image(_draw_uniform(images, min_factor, 1.9))).clamp_(0, 1)


def blur_images(images: Tensor) -> Tensor:
    """Return the images at sharpness 0. torchvision's form copies its kernel from the host on every call."""
    blurred = images.clone()
    if min(images.shape[2:]) > 2:
        blurred[..., 1:-1, 1:-1] = (9 * F.avg_pool2d(images, 3, stride=1) + 4 * images[..., 1:-1, 1:-1]) / 13
    return blurred


def _draw_erasing_masks(images: Tensor, probability: float) -> Tensor:
    """Return the masks of random erasing (Zhong et al., 2020): 2-33% of the area, at an aspect ratio of 0.3-3.3."""
    _, _, height, width = images.shape
    area = _draw_uniform(images, 0.02, 0.33) * height * width * (_draw_uniform(images, 0, 1) < probability)
    aspect_ratio = _draw_uniform(images, math.log(0.3), math.log(3.3)).exp()
    box_height = (area * aspect_ratio).sqrt().round().clamp_max(height).long()
    box_width = (area / aspect_ratio).sqrt().round().clamp_max(width).long()
    top, left = _draw_integers(height - box_height), _draw_integers(width - box_width)
    return make_box_masks(images, top, left, box_height, box_width)
