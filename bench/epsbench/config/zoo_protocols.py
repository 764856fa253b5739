"""What the zoo models of a study imply for its data: the resize and crop, the test files and the default eps."""

from dataclasses import replace

from epsbench.config.study import Study
from epsbench.core.errors import InputError
from epsbench.core.optional_imports import import_optional
from epsbench.data.builtin import BuiltinDataset
from epsbench.data.catalog import BUILTIN_DATASETS, CUSTOM_DATASET_DEFAULTS, DatasetDefaults
from epsbench.data.encoded_dataset import DecodeOptions, EncodedDataset
from epsbench.data.resize_crop import (
    ResizeCrop,
    make_center_crop,
    make_exact_resize_crop,
    make_opaque_resize_crop,
    make_timm_resize_crop,
)
from epsbench.data.split import Dataset
from epsbench.models.loading import robustbench_zoo
from epsbench.models.loading.robustbench_zoo import ZooEntry
from epsbench.models.loading.spec import ModelSpec
from epsbench.models.loading.timm_zoo import get_timm_transform_options
from epsbench.models.loading.zoos import find_zoo_preset


def find_zoo_entry(spec: ModelSpec, dataset: Dataset, norm: str) -> ZooEntry | None:
    """Return the RobustBench checkpoint that `spec` names for `dataset` and `norm`, or None for any other model."""
    if spec.zoo != "robustbench":
        return None
    return robustbench_zoo.find_entry(spec.zoo_name, lambda: _identify_dataset(dataset), norm)


def list_imagenet_entries(study: Study, dataset: Dataset) -> list[ZooEntry]:
    """Return the RobustBench ImageNet checkpoints that `study` evaluates on `dataset`."""
    entries = (find_zoo_entry(spec, dataset, threat.norm) for spec in study.models for threat in study.threats)
    return [entry for entry in entries if entry and entry.dataset == "imagenet"]


def choose_dataset_defaults(study: Study, imagenet_entries: list[ZooEntry]) -> DatasetDefaults:
    """Return the defaults of the study's data set, with RobustBench's eps if there are `imagenet_entries`."""
    defaults = BUILTIN_DATASETS.get(study.dataset, CUSTOM_DATASET_DEFAULTS)
    return replace(defaults, linf=robustbench_zoo.IMAGENET_EPS) if imagenet_entries else defaults


def choose_decode_options(study: Study, imagenet_entries: list[ZooEntry]) -> DecodeOptions:
    """Return how to decode an image folder: as the zoo models were published, unless `study.image_size` differs."""
    size = study.image_size
    candidates = [make_exact_resize_crop(robustbench_zoo.get_preprocessing(entry)) for entry in imagenet_entries]
    if size:
        candidates = [candidate for candidate in candidates if candidate.height == size] or [make_center_crop(size)]
    else:
        candidates += [_get_timm_resize_crop(spec.zoo_name) for spec in study.models if spec.zoo == "timm"]
        presets = filter(None, map(find_zoo_preset, study.models))
        candidates += [make_opaque_resize_crop(preset.resize_crop, preset.description) for preset in presets]
    if len(set(candidates)) > 1:
        advice = "run them separately" if imagenet_entries else "run them separately, or pass --image-size"
        descriptions = "; ".join(sorted({candidate.description for candidate in candidates}))
        raise InputError(f"these models resize images differently ({descriptions}); {advice}")
    test_files = robustbench_zoo.list_imagenet_files() if imagenet_entries else None
    return DecodeOptions(candidates[0] if candidates else None, test_files=test_files)


def _get_timm_resize_crop(name: str) -> ResizeCrop:
    options = get_timm_transform_options(name)
    return make_timm_resize_crop(import_optional("timm.data").create_transform(**options), options)


def _identify_dataset(dataset: Dataset) -> str:
    """Return RobustBench's name for `dataset`, inferred from its classes and image size."""
    if isinstance(dataset, BuiltinDataset):
        return dataset.name
    is_image_folder = isinstance(dataset, EncodedDataset)
    if (isinstance(dataset, EncodedDataset) and dataset.has_synset_names) or dataset.class_count > 100:
        return "imagenet"
    if is_image_folder and dataset.has_known_class_count and dataset.class_count in (10, 100):
        return f"cifar{dataset.class_count}"
    if dataset.test.images.shape[1:] != (32, 32):
        return "imagenet"
    return "cifar100" if dataset.class_count > 10 else "cifar10"
