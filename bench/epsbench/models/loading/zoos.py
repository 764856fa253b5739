"""Looks up the preset of a model from transformers or torchvision."""

from functools import lru_cache
from pathlib import Path

from epsbench.models.loading.hugging_face_zoo import get_hugging_face_preset
from epsbench.models.loading.spec import ModelSpec
from epsbench.models.loading.torchvision_zoo import get_torchvision_preset
from epsbench.models.loading.zoo_presets import ZooPreset

_get_hub_preset = lru_cache(get_hugging_face_preset)


def find_zoo_preset(spec: ModelSpec) -> ZooPreset | None:
    if spec.zoo == "hf":  # A local directory may change between runs of one process, so it is not cached.
        return (get_hugging_face_preset if Path(spec.zoo_name).is_dir() else _get_hub_preset)(spec.zoo_name)
    return get_torchvision_preset(spec.zoo_name, spec.weights) if spec.zoo == "torchvision" else None
