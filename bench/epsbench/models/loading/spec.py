"""The specification of an external model, which epsbench evaluates but does not train."""

from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import model_validator

from epsbench.core.settings import CommaList, Number, Positive, Settings
from epsbench.models.loading.labels import make_factory_label, make_file_label

ZOO_NAMES = ("timm", "hf", "torchvision", "robustbench")


class FactoryReference(NamedTuple):
    """The parts of file.py:factory or package.module:factory. `location` is empty if the source has no colon."""

    location: str
    name: str

    @property
    def is_valid(self) -> bool:
        return bool(self.location) and self.name.replace(".", "").isidentifier()

    @property
    def file_path(self) -> Path | None:
        return Path(self.location) if self.location.endswith(".py") else None


class ModelSpec(Settings):
    name: str | None = None
    source: str | None = None
    """One of file.py:factory, package.module:factory, ZOO:NAME and FILE.pt2."""
    arch: str | None = None
    """The built-in architecture. It defaults to the one stored in the weights, and then to the data set's."""
    weights: Path | None = None
    weights_key: str | None = None
    surrogate: str | None = None
    """A factory that takes the network with its weights, and returns the module that supplies its gradients."""
    mean: Annotated[tuple[Number, ...], CommaList] | None = None
    std: Annotated[tuple[Positive, ...], CommaList] | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if (self.source and self.arch) or not (self.source or self.weights):
            raise ValueError("a model requires either a source without an arch, or weights for a built-in arch")
        if (self.mean is None) != (self.std is None):
            raise ValueError("mean and std must be given together")
        if self.mean and self.zoo and not self.weights:
            raise ValueError(f"source={self.source} includes its own normalization; omit mean and std")
        if self.weights_key and not self.weights:
            raise ValueError(f"weights_key={self.weights_key} requires weights")
        if self.weights and self.zoo == "robustbench":
            raise ValueError(f"source={self.source} loads its weights from --model-dir; omit weights")
        return self

    @property
    def zoo(self) -> str | None:
        prefix = (self.source or "").partition(":")[0]
        return prefix if prefix in ZOO_NAMES else None

    @property
    def zoo_name(self) -> str:
        return str(self.source).partition(":")[2]

    @property
    def is_exported(self) -> bool:
        return str(self.source).lower().endswith(".pt2")

    @property
    def factory(self) -> FactoryReference:
        location, _, name = str(self.source).rpartition(":")
        return FactoryReference(location, name)

    @property
    def label(self) -> str:
        if not self.name and self.weights:
            return make_file_label(Path(self.weights))
        if not self.name and not self.zoo and self.factory.file_path:
            return make_factory_label(self.factory.file_path, self.factory.name)
        return self.short_label

    @property
    def short_label(self) -> str:
        """The label without a directory or a factory's name. `--weights NAME=FILE` and format-1 baselines use it."""
        if self.name or self.weights:
            return self.name or Path(self.weights or "").stem
        if self.zoo:
            return self.zoo_name
        if self.factory.file_path:
            return self.factory.file_path.stem
        return self.factory.name if self.factory.location else Path(self.factory.name).stem
