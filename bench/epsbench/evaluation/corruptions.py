"""Accuracy under common corruptions. Each type and severity is one evaluation, and `analysis` averages them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, field_validator

from epsbench.core.corruptions import MEAN_LABEL, SCORED_TYPES, SEVERITIES, UNSCORED_TYPES
from epsbench.core.errors import InputError, make_unknown_name_error
from epsbench.core.records import Outcome, PluginInfo
from epsbench.core.roles import Role
from epsbench.core.settings import CommaList
from epsbench.core.threats import ALL_NORMS, Threat
from epsbench.data.corrupted_images import has_corruption, open_corrupted_images
from epsbench.data.split import Split, convert_to_float
from epsbench.evaluation.direct import DirectEvaluation
from epsbench.evaluation.evaluator import BATCH_DEPENDENCE_WARNING
from epsbench.runtime.cost import CostMeter
from epsbench.runtime.optimized import OptimizedModel

_DIRECTORY_NAMES = {"cifar10": "CIFAR-10-C", "cifar100": "CIFAR-100-C"}
_IMAGENET_DIRECTORY_NAME = "ImageNet-C"
_SOURCES = "CIFAR-10-C, CIFAR-100-C and ImageNet-C are the Zenodo records 2535967, 3555552 and 2235448"


class Corruptions(DirectEvaluation):
    """Accuracy on CIFAR-10-C, CIFAR-100-C or ImageNet-C: one result per type and severity, and their mean."""

    name = MEAN_LABEL
    role: ClassVar[Role] = "corruption"
    norms = ALL_NORMS
    shard_size = 2500

    directory: Path | None = None
    """The extracted set. The default is its usual name, such as CIFAR-10-C, in --data-dir."""
    types: Annotated[tuple[str, ...], CommaList] = ()
    """The corruption types. The default is those of the 15 scored types that the directory has."""
    severities: Annotated[tuple[Annotated[int, Field(ge=1, le=5)], ...], CommaList, Field(min_length=1)] = SEVERITIES
    """The severities, from 1 to 5."""

    @field_validator("types")
    @classmethod
    def _check_types(cls, types: tuple[str, ...]) -> tuple[str, ...]:
        if unknown_names := [name for name in types if name not in (*SCORED_TYPES, *UNSCORED_TYPES)]:
            raise make_unknown_name_error("corruption", unknown_names[0], (*SCORED_TYPES, *UNSCORED_TYPES))
        return types

    @property
    def label(self) -> str:
        is_part = len(self.types) == len(self.severities) == 1
        return f"{self.name}[{self.types[0]},{self.severities[0]}]" if is_part else self.name

    def get_info(self) -> PluginInfo:
        """Omit the directory, which differs between machines."""
        info = super().get_info()
        return info.model_copy(update={"settings": info.settings | {"directory": None}})

    def list_parts(self, dataset_name: str, data_directory: Path) -> Sequence[dict[str, Any]]:
        name = _DIRECTORY_NAMES.get(dataset_name, _IMAGENET_DIRECTORY_NAME)
        directory = (self.directory or data_directory).expanduser()
        if not self.directory or (directory / name).is_dir():
            directory /= name
        types = self.types or [each for each in SCORED_TYPES if has_corruption(directory, each)]
        if missing_types := [each for each in types or SCORED_TYPES if not has_corruption(directory, each)]:
            raise InputError(
                f"{directory} has neither {missing_types[0]}.npy nor a directory {missing_types[0]}. "
                f"Set corruptions.directory to the extracted set; {_SOURCES}"
            )
        return [
            {"directory": directory, "types": [corruption], "severities": [severity]}
            for corruption in types
            for severity in self.severities
        ]

    def inspect_inputs(self, images: Split) -> str:
        return open_corrupted_images(*self._get_location(), images).compute_digest()

    def evaluate_images(self, model: OptimizedModel, images: Split, threat: Threat, device: torch.device) -> Outcome:
        meter = CostMeter(model.state.passes, device)
        pixels = open_corrupted_images(*self._get_location(), images).read_pixels()
        is_correct = model.check_correct(convert_to_float(pixels.to(device).contiguous()), images.labels.to(device))
        return Outcome(
            indices=images.indices.tolist(),
            withstood=is_correct.int().tolist(),
            doubts=[BATCH_DEPENDENCE_WARNING] if model.reference_model.is_batch_dependent else [],
            cost=meter.get_cost(),
        )

    def _get_location(self) -> tuple[Path, str, int]:
        """Return the directory, the type and the severity of a part."""
        assert self.directory is not None
        return self.directory, self.types[0], self.severities[0]
