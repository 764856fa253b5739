"""Removes directories from published records, since a path can reveal an account, a host or a project name."""

import re
import shlex
from typing import Any

from epsbench.core.records import Record

_DIRECTORY_PATTERN = re.compile(
    r"""
    (?: ^ | (?<=[=:,+\[('"\s]) ) (?<!\d\s)      # At the start of a value, and not within "8 /255".
    (?: file:// )?
    (?: (?: ~[\w.-]* | (?:\./)?\.\. | [A-Za-z]: ) [/\\] | / | \\\\ ) (?![/\s])
    (?: (?: (?! ,\w+= | [,+]/ | \s/ ) . )* [/\\] (?=[^/\\,\]]) )?     # Up to the last separator of this path.
    """,
    re.VERBOSE,
)


def redact_paths[R: Record](record: R) -> R:
    """Return `record` with each absolute, home-relative or parent-relative path reduced to its last component."""
    fields = record.model_dump(mode="json")
    redacted = _redact_value(fields)
    return record if redacted == fields else type(record).model_validate(redacted)  # type: ignore[return-value]


def _redact_value(value: Any, key: str = "") -> Any:
    if key == "samples":  # Base64 contains slashes.
        return value
    if isinstance(value, dict):
        return {name: _redact_value(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return value if value and isinstance(value[0], int | float) else [_redact_value(item) for item in value]
    if not isinstance(value, str):
        return value
    if key == "command" and value.startswith("bench "):
        return shlex.join(_DIRECTORY_PATTERN.sub("", argument) for argument in shlex.split(value))
    return _DIRECTORY_PATTERN.sub("", value)
