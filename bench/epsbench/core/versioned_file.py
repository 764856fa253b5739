"""Reads and writes JSON files that state their format version, and rejects those of a later release."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from epsbench.core.errors import InputError
from epsbench.core.files import write_text
from epsbench.core.settings import format_validation_error

FORMAT = 1
"""The format of a file that has none of the fields that later formats added. Every release reads it."""
NEWEST_FORMAT = 2
"""Adds `backend`, the norms L1 and L0, three roles, and the other fields that are omitted when they are None."""


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


class VersionedFile(FrozenModel):
    """A JSON file whose `format` is the version of its schema."""

    format: int = FORMAT

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.from_fields(read_fields(path), path)

    @classmethod
    def from_fields(cls, fields: dict[str, Any], path: Path) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(f"{path} is corrupt: {format_validation_error(error)}") from None

    def save(self, path: Path) -> None:
        """Write the file atomically with one top-level field per line, which keeps lists compact and diffs readable."""
        fields = self.model_dump(mode="json")
        lines = (f' "{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in fields.items())
        write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


class NewerFormatError(InputError):
    """A file was written by a later release. Unlike a corrupt file, it is never overwritten."""


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} is not an epsbench file: it has no format version")
    if version > NEWEST_FORMAT:
        raise NewerFormatError(
            f"{path} has format version {version}, but this release reads only up to {NEWEST_FORMAT}; upgrade epsbench"
        )


def read_fields(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is corrupt or truncated: {error}") from None
    check_format(fields.get("format") if isinstance(fields, dict) else None, path)
    return fields
