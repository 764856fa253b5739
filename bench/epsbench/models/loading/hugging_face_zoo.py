"""Loads transformers' image classifiers, from the Hugging Face hub or from a local directory."""

import json
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from epsbench.core.errors import InputError, format_exception
from epsbench.core.optional_imports import import_optional
from epsbench.models.inspection.normalization import Normalization
from epsbench.models.loading.weights import format_names
from epsbench.models.loading.zoo_presets import ZooPreset

_GEOMETRY_KEYS = ("image_processor_type", "do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct")


def build_hugging_face_model(name: str) -> nn.Module:
    """Load the classifier `name`. Its repository's own code is never run."""
    model, report = _load_pretrained("AutoModelForImageClassification", name, output_loading_info=True)
    if missing_names := [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]:
        raise InputError(f"hf:{name} is not a trained classifier: it has no weights for {format_names(missing_names)}")
    return model


def get_hugging_face_preset(name: str) -> ZooPreset:
    config, processor = (_load_pretrained(kind, name) for kind in ("AutoConfig", "AutoImageProcessor"))

    def process_image(image: Image.Image, **options: bool) -> torch.Tensor:
        return processor(image, return_tensors="pt", **options)["pixel_values"][0]

    def resize_crop(image: Image.Image) -> Image.Image:
        pixels = process_image(image, do_rescale=False, do_normalize=False)
        return Image.fromarray(pixels.float().round().clamp(0, 255).byte().permute(1, 2, 0).numpy())

    mean, std = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    mean, std = (torch.tensor(values, dtype=torch.float64).expand(3) for values in (mean, std))
    probe = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), dtype=np.uint8))
    pixels = torch.from_numpy(np.array(resize_crop(probe))).permute(2, 0, 1) / 255
    if ((pixels - mean.view(3, 1, 1)) / std.view(3, 1, 1) - process_image(probe)).abs().max() > 0.02 / std.min():
        raise InputError(
            f"the image processor of hf:{name} does more than resize and normalize; "
            "wrap the model and those steps in a factory, and pass it as --model file.py:factory"
        )
    settings = processor.to_dict()
    return ZooPreset(
        normalization=Normalization(tuple(mean.tolist()), tuple(std.tolist())),
        fixed_size=pixels.shape[-1] if getattr(config, "image_size", None) else None,
        class_names=tuple(config.id2label[index] for index in range(config.num_labels)),
        resize_crop=resize_crop,
        description=json.dumps({key: settings[key] for key in _GEOMETRY_KEYS if settings.get(key)}, default=str),
    )


def _load_pretrained(class_name: str, name: str, **options: bool) -> Any:
    transformers = import_optional("transformers", extra="hf")
    try:
        return getattr(transformers, class_name).from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        raise InputError(f"transformers could not load {name!r} ({format_exception(error)})") from error
