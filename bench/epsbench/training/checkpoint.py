"""Saving and loading the checkpoint from which an interrupted training resumes."""

import logging
import zipfile
from pathlib import Path
from typing import Any

import torch

from epsbench.core.files import write_atomically
from epsbench.core.versioned_file import FORMAT, check_format

logger = logging.getLogger(__name__)


def save_checkpoint(path: Path, **state: Any) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save({"format": FORMAT, **state}, file)
        except RuntimeError as error:
            # torch's archive writer hides an OSError, such as a full disk, behind its own RuntimeError.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """Return the state saved at `path`, or None if the file is missing or corrupt."""
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            is_intact = archive.testzip() is None
    except zipfile.BadZipFile:
        is_intact = False
    if not is_intact:
        logger.warning("%s is corrupt or truncated, so the training restarts from the first epoch", path)
        return None
    state = torch.load(path, map_location="cpu", weights_only=True)
    check_format(state.get("format"), path)
    return state
