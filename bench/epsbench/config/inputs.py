"""The data and the plugins that a run's jobs read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor, nn

from epsbench.core.epoch_report import EpochReport
from epsbench.core.plugin import Plugin
from epsbench.core.records import DataInfo
from epsbench.data.encoded_dataset import DecodeOptions, EncodedDataset
from epsbench.data.factory import open_dataset
from epsbench.data.split import Dataset, Split

_PROBE_IMAGE_COUNT = 4


@dataclass(frozen=True)
class InMemoryInputs:
    """The objects that the Python API passes in place of names. They cannot be sent to another process."""

    modules: Mapping[str, nn.Module] = field(default_factory=dict)
    dataset: Dataset | None = None
    plugin_classes: Sequence[type[Plugin]] = ()
    has_factory: bool = False
    """Whether the architecture is a callable."""
    on_epoch: Callable[[EpochReport], object] | None = None

    def __bool__(self) -> bool:
        """Return whether the results depend on any of the objects."""
        return bool(self.modules or self.dataset or self.plugin_classes or self.has_factory)


@dataclass(frozen=True)
class DataSpec:
    """All that a process needs to open a run's data."""

    name: str
    directory: Path | None
    image_limit: int | None
    decode_options: DecodeOptions = field(default_factory=DecodeOptions)

    def open_data(self) -> "RunData":
        return RunData(self, open_dataset(self.name, self.directory, self.decode_options, self.image_limit))


@dataclass(frozen=True)
class RunData:
    """An open data set. Its images are read when they are first used."""

    spec: DataSpec
    dataset: Dataset

    @cached_property
    def test(self) -> Split:
        """The test images of the run: at most `spec.image_limit` of them."""
        return self.dataset.test.take_subset(self.spec.image_limit)

    def with_decode_options(self, decode_options: DecodeOptions) -> "RunData":
        """Return a view of the same image folder under `decode_options`."""
        assert isinstance(self.dataset, EncodedDataset)
        return RunData(
            replace(self.spec, decode_options=decode_options), self.dataset.with_decode_options(decode_options)
        )

    def load_probe(self) -> Tensor:
        """Return the first few test images of the run, on which a model's faster backends are checked."""
        return self.test.get_range(0, _PROBE_IMAGE_COUNT).load_batch().images

    def load_fingerprint_probe(self) -> Tensor:
        """Return the first few images of the whole test set, so that `image_limit` changes no model's fingerprint."""
        return self.dataset.test.get_range(0, _PROBE_IMAGE_COUNT).load_batch().images

    def describe_split(self, split: Split) -> DataInfo:
        """Return the record of `split`. Hashing reads every image's file, and so rejects a corrupt one."""
        return DataInfo(name=self.dataset.name, sha256=split.digest, n=len(split), classes=self.dataset.class_count)
