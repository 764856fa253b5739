"""The preprocessing and the class names that a zoo publishes with a model."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from epsbench.models.inspection.normalization import Normalization


@dataclass(frozen=True, kw_only=True)
class ZooPreset:
    normalization: Normalization
    fixed_size: int | None
    """The side length that the network requires, or None if it takes any."""
    class_names: tuple[str, ...] | None
    resize_crop: Callable[[Image.Image], Image.Image]
    """The steps that come before the conversion to a tensor."""
    description: str
    """A text that is equal for presets with the same `resize_crop`."""
