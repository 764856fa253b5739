"""Numbers the classes of a data set that names them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from epsbench.core.arrays import MAX_CLASSES
from epsbench.core.errors import InputError


@dataclass(frozen=True)
class ClassIndex:
    labels: dict[str, int]
    """The index of each class that the data set has."""
    names: tuple[str, ...] | None
    """The name of each index, or None if the classes are given as indices."""

    @classmethod
    def from_names(cls, found_names: Collection[str], ordered_names: Sequence[str] | None, dataset_name: str) -> Self:
        """Number `found_names` as in `ordered_names`, or else by their value if all are integers, or else sorted."""
        if not ordered_names and all(name.isdecimal() for name in found_names):
            if (last_index := max(map(int, found_names))) >= MAX_CLASSES:
                raise InputError(
                    f"{dataset_name}: numeric class names are class indices, and {last_index} is over the limit of "
                    f"{MAX_CLASSES - 1}"
                )
            return cls({name: int(name) for name in found_names}, None)
        names = tuple(ordered_names or sorted(found_names))
        indices = {name: index for index, name in enumerate(names)}
        return cls({name: indices[name] for name in found_names}, names)

    @property
    def class_count(self) -> int:
        return len(self.names) if self.names else max(2, max(self.labels.values()) + 1)
