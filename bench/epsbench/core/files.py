"""Atomic writes and content digests."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from epsbench.core.errors import JobError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` when the block exits. An exception leaves `path` unchanged."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror or error}. Completed work has been saved.") from None
    finally:
        if temporary_path.parent.is_dir():
            temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def compute_digest(*parts: Any) -> str:
    """Return the hexadecimal SHA-256 of `parts` serialized as JSON. The order of dictionary keys is ignored."""
    return hashlib.sha256(json.dumps(parts, default=to_jsonable_python, sort_keys=True).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def slugify(text: str) -> str:
    """Return `text` as at most 48 characters of [a-z0-9-], which are safe in a file name or a link."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:48] or "x"
