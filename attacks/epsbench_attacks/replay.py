"""Evaluation of adversarial examples that are read from a file."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from epsbench.core.arrays import convert_to_images, read_arrays
from epsbench.core.attack import Attack, Target
from epsbench.core.batch import Batch
from epsbench.core.errors import InputError
from epsbench.core.files import compute_file_digest
from epsbench.core.roles import Role
from epsbench.core.threats import ALL_NORMS, Threat

_EXAMPLE_KEYS: tuple[str, ...] = ("x_adv", "adv_complete", "adv", "x_test")


class Replay(Attack):
    """Scores a file of examples, after checking that each lies within eps of its test image."""

    name = "replay"
    norms = ALL_NORMS
    role: ClassVar[Role] = "replay"
    attacks_misclassified = True
    trusts_gradients = False

    file: Path = Field(exclude=True)
    """An .npy, .npz or torch.save file of images in test order, or with an `indices` array of test indices."""

    @property
    def label(self) -> str:
        return f"replay[{self.file.name}]"

    def get_input_digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        return compute_file_digest(self.file)

    @cached_property
    def _cache_by_shape(self) -> dict[torch.Size, tuple[Tensor, dict[int, int]]]:
        return {}

    def _load_examples(self, shape: torch.Size) -> tuple[Tensor, dict[int, int]]:
        """Return the examples and a map from test index to row. The test images' `shape` decides the channel axis."""
        arrays = read_arrays(self.file)
        keys = [key for key in _EXAMPLE_KEYS if key in arrays][:1]
        keys = keys or [key for key, array in arrays.items() if array.ndim > 2]
        if len(keys) != 1:
            raise InputError(
                f"{self.file} contains {', '.join(arrays) or 'no arrays'}; store the examples under the key x_adv"
            )
        (key,) = keys
        images = convert_to_images(
            arrays[key], f"{key} of {self.file}", is_channels_first=arrays[key].shape[1:] == shape
        )
        indices = arrays["indices"].reshape(-1).tolist() if "indices" in arrays else range(len(images))
        if len(indices) != len(images):
            raise InputError(f"{self.file} has {len(images)} examples but {len(indices)} indices")
        return images, {index: row for row, index in enumerate(indices)}

    def _get_examples(self, batch: Batch) -> Tensor:
        shape = batch.images.shape[1:]
        if shape not in self._cache_by_shape:
            self._cache_by_shape[shape] = self._load_examples(shape)
        images, row_by_index = self._cache_by_shape[shape]
        if images.shape[1:] != shape:
            raise InputError(f"{self.file} has images of shape {tuple(images.shape[1:])}; expected {tuple(shape)}")
        try:
            examples = images[[row_by_index[index] for index in batch.indices.tolist()]].to(batch.images.device)
        except KeyError as missing_index:
            raise InputError(
                f"{self.file} has {len(row_by_index)} examples, and none for image {missing_index}; lower --n"
            ) from None
        return examples if examples.is_floating_point() else examples / 255

    def check_images(self, batch: Batch, threat: Threat) -> None:
        examples = self._get_examples(batch)
        if not threat.contains(examples, batch.images).all():
            distance, row = threat.size(examples - batch.images).max(dim=0)
            raise InputError(
                f"{self.file} exceeds the budget of {threat}: the example for image {batch.indices[row]} is at "
                f"distance {distance:.4g} ({distance * 255:.3g}/255). Check the order of the examples, or raise --eps"
            )

    def propose(self, model: Target, batch: Batch, threat: Threat) -> Tensor:
        return self._get_examples(batch)
