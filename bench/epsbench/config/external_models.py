"""Inspects the models that epsbench does not train, and adapts the decoding of an image folder to them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from epsbench.config.inputs import RunData
from epsbench.core.errors import InputError
from epsbench.core.records import ModelInfo
from epsbench.data.arrays import ArrayDataset
from epsbench.data.builtin import BuiltinDataset
from epsbench.data.encoded_dataset import EncodedDataset
from epsbench.models.inspection.mismatch import Sample
from epsbench.models.loading.loader import Inspection, LoadContext, ModelLoader
from epsbench.models.loading.robustbench_zoo import ZooEntry, read_published_figures
from epsbench.models.loading.spec import ModelSpec
from epsbench.models.loading.timm_zoo import list_imagenet_synsets
from epsbench.models.loading.weights import format_names

log = logging.getLogger(__name__)

_MIN_SAMPLE_IMAGES, _MAX_SAMPLE_IMAGES = 32, 128
_IMAGENET_CLASS_COUNT = 1000


@dataclass(frozen=True)
class ModelSource:
    """All that a process needs, besides the data, to load an external model."""

    spec: ModelSpec
    default_arch: str
    image_size: int | None
    """The side of the square that the model resizes its input to."""
    model_directory: Path
    zoo_entry: ZooEntry | None
    info_directory: Path | None
    module: nn.Module | None = field(compare=False)
    """The user's own object, if the model was passed to the Python API."""

    def make_loader(self, data: RunData) -> ModelLoader:
        context = LoadContext(
            probe=data.load_fingerprint_probe(),
            class_count=data.dataset.class_count,
            default_arch=self.default_arch,
            image_size=self.image_size,
            model_directory=self.model_directory,
            zoo_entry=self.zoo_entry,
        )
        return ModelLoader(self.spec, context, self.module)


@dataclass(frozen=True)
class ExternalModel:
    source: ModelSource
    inspection: Inspection
    published: dict[str, str] | None = None
    """The figures that RobustBench publishes for the model."""

    def choose_class_names(self, data_names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Return `data_names`, unless they are absent or synsets and the model has its own."""
        are_words = data_names and not all(name[1:].isdecimal() for name in data_names)
        return data_names if are_words else self.inspection.class_names or data_names

    @property
    def info(self) -> ModelInfo:
        return self.inspection.info

    @property
    def arch(self) -> str | None:
        """The built-in architecture, or None if the user's code or a zoo builds the model."""
        return self.inspection.variant.arch if self.inspection.variant else None


def inspect_models(
    sources: Sequence[ModelSource], data: RunData, device: torch.device
) -> tuple[dict[ModelSource, ExternalModel], RunData]:
    """Load each of `sources` and check it on `device`. Return the models, and `data` decoded as all of them need.

    An image folder does not determine its channel count, nor the class indices of a subset of ImageNet's synsets.
    The first model that needs other values sets them for the run. Raise InputError for a model that does not fit.
    """
    models: dict[ModelSource, ExternalModel] = {}
    while pending := [source for source in sources if source not in models]:
        source = pending[0]
        try:
            inspection, adapted_data = _inspect_with_either_channel_count(source, data, device)
        except InputError as error:
            raise InputError(f"{source.spec.label}: {error}") from error
        if adapted_data is not data:  # Each option changes at most once. The earlier models must fit its new value.
            models, data = {}, adapted_data
        published = (
            read_published_figures(source.zoo_entry, source.info_directory)
            if source.zoo_entry and source.info_directory
            else None
        )
        models[source] = ExternalModel(source, inspection, published)
    for model in models.values():
        _log_findings(model.inspection)
    return models, data


def _inspect_with_either_channel_count(
    source: ModelSource, data: RunData, device: torch.device
) -> tuple[Inspection, RunData]:
    """Grayscale images are often saved in color formats, and color models are often run on grayscale images."""
    try:
        return _inspect_model(source, data, device)
    except InputError as error:
        if not isinstance(data.dataset, EncodedDataset) or data.spec.decode_options.channel_count:
            raise
        other_channel_count = 3 if data.test.images.shape[0] == 1 else 1
        decode_options = replace(data.spec.decode_options, channel_count=other_channel_count)
        try:
            return _inspect_model(source, data.with_decode_options(decode_options), device)
        except InputError:
            raise error from None


def _inspect_model(source: ModelSource, data: RunData, device: torch.device) -> tuple[Inspection, RunData]:
    def load_sample(class_count: int, class_names: tuple[str, ...] | None, device: torch.device) -> Sample:
        nonlocal data
        data = _match_classes(data, class_count, class_names)
        dataset = data.dataset
        images = dataset.test.take_subset(min(_MAX_SAMPLE_IMAGES, max(_MIN_SAMPLE_IMAGES, len(data.test))))
        is_adversarial = isinstance(dataset, ArrayDataset) and dataset.has_adversarial_examples
        return Sample(images.load_batch(device), isinstance(dataset, BuiltinDataset), is_adversarial)

    inspection = source.make_loader(data).inspect_model(load_sample, device)
    return inspection, data


def _match_classes(data: RunData, class_count: int, class_names: tuple[str, ...] | None) -> RunData:
    """Return `data` with the labels of a model of `class_count` classes, or raise InputError if there are none."""
    dataset = data.dataset
    if class_names and dataset.class_names and class_names != dataset.class_names:
        names = dataset.labels if isinstance(dataset, EncodedDataset) else dataset.class_names
        if all(class_names.count(name) == 1 for name in names):  # The model numbers the same classes in another way.
            if isinstance(dataset, EncodedDataset) and not data.spec.decode_options.class_names:
                return data.with_decode_options(replace(data.spec.decode_options, class_names=class_names))
            raise InputError(
                f"the model's classes start with {class_names[:3]}, but the data's with {dataset.class_names[:3]}"
            )
    may_be_imagenet_subset = class_count == _IMAGENET_CLASS_COUNT and dataset.class_count != class_count
    if may_be_imagenet_subset and isinstance(dataset, EncodedDataset) and dataset.has_synset_names:
        synsets = list_imagenet_synsets()
        if set(dataset.labels) <= set(synsets):
            return data.with_decode_options(replace(data.spec.decode_options, class_names=synsets))
    if class_count < dataset.class_count or (class_count > dataset.class_count and dataset.has_known_class_count):
        advice = "; name each class directory by its class index" if isinstance(dataset, EncodedDataset) else ""
        raise InputError(f"the model has {class_count} classes, but {dataset.name} has {dataset.class_count}{advice}")
    return data


def _log_findings(inspection: Inspection) -> None:
    name = inspection.info.name
    if inspection.unused_tensors:
        unused_names = format_names(inspection.unused_tensors)
        log.warning("%s: the checkpoint also holds %s, which the model does not use", name, unused_names)
    for message in (*inspection.notes, *inspection.warnings):
        log.warning("%s: %s", name, message)
