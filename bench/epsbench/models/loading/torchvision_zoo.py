"""Loads torchvision's classifiers, as NAME or NAME.WEIGHTS, such as resnet50.IMAGENET1K_V1."""

from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

from epsbench.core.errors import InputError, format_exception, make_unknown_name_error
from epsbench.models.inspection.normalization import Normalization
from epsbench.models.loading.zoo_presets import ZooPreset

_FIXED_SIZE_PREFIXES = ("vit_", "maxvit_", "inception_")
_INCEPTION_NAMES = ("googlenet", "inception_v3")


def build_torchvision_model(name: str, weights_path: Path | None, **options: Any) -> nn.Module:
    """Return the model with its published weights, or with random ones if those at `weights_path` replace them."""
    from torchvision import models

    arch, weights = _find_weights(name, weights_path)
    if weights_path and arch in _INCEPTION_NAMES:  # torchvision sets these only when it loads the weights itself.
        options |= {"transform_input": True, "init_weights": False}
    if weights_path and arch.startswith("vit_"):
        options["image_size"] = weights.meta["min_size"][0]
    try:
        return models.get_model(arch, weights=None if weights_path else weights, **options)
    except Exception as error:
        raise InputError(
            f"torchvision could not load {name!r} ({format_exception(error)}). "
            f"Download {weights.url}, and pass it as --weights"
        ) from error


def has_auxiliary_heads(name: str) -> bool:
    return name.partition(".")[0].lower() in _INCEPTION_NAMES


def get_torchvision_preset(name: str, weights_path: Path | None) -> ZooPreset:
    from torchvision.transforms import functional

    arch, weights = _find_weights(name, weights_path)
    transform = weights.transforms()

    def resize_crop(image: Image.Image) -> Image.Image:
        resized = functional.resize(image, transform.resize_size, transform.interpolation, antialias=True)
        return functional.center_crop(resized, transform.crop_size)

    return ZooPreset(
        normalization=Normalization(tuple(transform.mean), tuple(transform.std)),
        fixed_size=transform.crop_size[0] if arch.startswith(_FIXED_SIZE_PREFIXES) else None,
        class_names=tuple(weights.meta["categories"]),
        resize_crop=resize_crop,
        description=f"Resize({transform.resize_size[0]}) {transform.interpolation.value}, "
        f"CenterCrop({transform.crop_size[0]})",
    )


def _find_weights(name: str, weights_path: Path | None) -> tuple[str, Any]:
    """Return the architecture and the weights that `name` or a published file name selects, or the default."""
    from torchvision import models

    arch, _, tag = name.partition(".")
    if (arch := arch.lower()) not in (known_names := models.list_models(models)):
        raise InputError(str(make_unknown_name_error("torchvision model", arch, known_names)).partition(" Choose")[0])
    entries = models.get_model_weights(arch).__members__
    if tag and tag.upper() not in entries:
        raise make_unknown_name_error(f"weights of {arch}", tag, entries)
    published = (each for each in entries.values() if weights_path and each.url.endswith(f"/{weights_path.name}"))
    return arch, entries[tag.upper()] if tag else next(published, entries["DEFAULT"])
