"""Loads models and their preprocessing settings from timm."""

from functools import cache
from typing import Any

from torch import nn

from epsbench.core.errors import InputError, format_exception
from epsbench.core.optional_imports import import_optional


@cache
def get_timm_config(name: str) -> dict[str, Any]:
    """Return the input size, crop, interpolation, mean and std that the model `name` was published with."""
    timm = import_optional("timm")
    try:
        if name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
            return timm.create_model(name).pretrained_cfg
        return timm.models.get_pretrained_cfg(name, allow_unregistered=False).to_dict()
    except Exception as error:
        raise InputError(f"timm has no model {name!r} ({format_exception(error)})") from error


def get_timm_transform_options(name: str) -> dict[str, Any]:
    """Return the arguments of `timm.data.create_transform` that determine the resize and crop for the model `name`."""
    config = import_optional("timm.data").resolve_data_config(pretrained_cfg=get_timm_config(name))
    options = {key: config[key] for key in ("input_size", "interpolation", "crop_pct", "crop_mode")}
    # The "border" crop mode pads with the mean color.
    return options | ({"mean": tuple(config["mean"])} if config["crop_mode"] == "border" else {})


def build_timm_model(name: str, pretrained: bool, **options: int) -> nn.Module:
    """Build the timm model `name`. `options` may contain timm's `num_classes` and `in_chans`."""
    try:
        return import_optional("timm").create_model(name, pretrained=pretrained, **options)
    except Exception as error:
        raise InputError(f"timm could not load {name!r} ({format_exception(error)})") from error


def infer_timm_options(model: nn.Module, weights: dict[str, Any]) -> dict[str, int]:
    """Return the `num_classes` and `in_chans` in which the fine-tuned `weights` differ from `model`."""
    config: Any = model.pretrained_cfg
    state_dict, options = model.state_dict(), {}
    for option, config_key, dimension in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        layer_names = config.get(config_key) or ()
        for layer_name in [layer_names] if isinstance(layer_names, str) else layer_names:
            name = f"{layer_name}.weight"
            if name in weights and weights[name].shape[dimension] != state_dict[name].shape[dimension]:
                options[option] = weights[name].shape[dimension]
    return options


def list_imagenet_synsets() -> tuple[str, ...]:
    return tuple(import_optional("timm.data").ImageNetInfo("imagenet-1k").label_names())
