"""The resize and crop that are applied to image files before evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from PIL import Image

from epsbench.core.errors import InputError


@dataclass(frozen=True)
class ResizeCrop:
    """A sequence of torchvision or timm transforms on PIL images, with an output of `height` × `width`.

    Two instances are equal if they have the same output size and the same `description` of their steps. `key` is
    hashed into the digest of the images, and therefore into every baseline that uses them. `shorter_side` is the length
    in pixels after the resize and before the crop. If `can_skip_steps` is true, an image that already has the output
    size is returned unchanged.
    """

    description: str
    steps: Sequence[Callable[[Image.Image], Image.Image]] = field(compare=False)
    height: int
    width: int
    key: str = field(compare=False)
    shorter_side: int = field(compare=False)
    can_skip_steps: bool = field(default=True, compare=False)

    def __call__(self, image: Image.Image) -> Image.Image:
        if self.can_skip_steps and image.size == (self.width, self.height):
            return image
        for step in self.steps:
            image = step(image)
        return image


def make_center_crop(size: int) -> ResizeCrop:
    """Resize the shorter side to `size` / 0.875, and crop the central square."""
    from torchvision.transforms import CenterCrop, Resize

    shorter_side = int(size / 0.875)
    steps = [Resize(shorter_side), CenterCrop(size)]
    return ResizeCrop(
        _describe_steps(steps), steps, size, size, _format_center_key(size, 0.875, "bilinear"), shorter_side
    )


def make_plain_resize(height: int, width: int) -> ResizeCrop:
    """Resize bilinearly without a crop, for images that were cropped before they were saved."""
    steps = [partial(Image.Image.resize, size=(width, height), resample=Image.Resampling.BILINEAR)]
    return ResizeCrop("resize", steps, height, width, f"resize {height}×{width}", min(height, width))


def make_opaque_resize_crop(step: Callable[[Image.Image], Image.Image], description: str) -> ResizeCrop:
    """Return another library's `step`, which applies to every image as it does in that library's own pipeline."""
    sizes = {step(Image.new("RGB", size)).size for size in ((48, 64), (64, 32))}
    if len(sizes) > 1:
        raise InputError(f"the model's preprocessing ({description}) gives images of several sizes; pass --image-size")
    ((width, height),) = sizes
    return ResizeCrop(description, [step], height, width, description, min(height, width), can_skip_steps=False)


def make_timm_resize_crop(transform: Any, options: dict[str, Any]) -> ResizeCrop:
    """Return the resize and crop of `transform`, the result of `timm.data.create_transform(**options)`."""
    _, height, width = options["input_size"]
    steps = _list_image_steps(transform)
    if options["crop_mode"] == "center" and height == width:
        key = _format_center_key(height, options["crop_pct"], options["interpolation"])
    else:
        key = repr(sorted(options.items()))
    return ResizeCrop(_describe_steps(steps), steps, height, width, key, int(min(height, width) / options["crop_pct"]))


def make_exact_resize_crop(transform: Any) -> ResizeCrop:
    """Return the resize and crop of the torchvision `transform`. It applies to every image, as a protocol requires."""
    steps = _list_image_steps(transform)
    height, width = steps[-1].size
    return ResizeCrop(
        _describe_steps(steps), steps, height, width, _describe_steps(steps), height, can_skip_steps=False
    )


def _list_image_steps(transform: Any) -> list[Any]:
    """Return the steps of a `Compose` that come before the conversion to a tensor."""
    steps = transform.transforms
    return steps[: next(index for index, step in enumerate(steps) if "ToTensor" in type(step).__name__)]


def _describe_steps(steps: list[Any]) -> str:
    def describe_step(step: Any) -> str:
        interpolation = getattr(step, "interpolation", "")
        return f"{type(step).__name__}({step.size}) {getattr(interpolation, 'value', interpolation)}".strip()

    return ", ".join(map(describe_step, steps))


def _format_center_key(size: int, crop_fraction: float, interpolation: str) -> str:
    """Return the `key` of a center crop. Baselines of format 1 hash this exact string, so it must not change."""
    return f"Framing(size={size}, crop_share={crop_fraction}, interpolation={interpolation!r})"
