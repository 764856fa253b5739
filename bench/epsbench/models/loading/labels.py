"""The default labels of external models, which say as much as is needed to tell one model from another."""

from pathlib import Path

from epsbench.core.errors import InputError
from epsbench.core.records import Training

_GENERIC_FILE_WORDS = {"best", "checkpoint", "ckpt", "dict", "final", "last", "model", "pytorch", "state", "weights"}
_GENERIC_FACTORY_WORDS = {"build", "create", "factory", "get", "load", "make", "model", "net", "network", "new"}


def make_file_label(path: Path) -> str:
    """Return the stem of `path`. A generic one is replaced by the training's name, or follows its directory's."""
    if not set(path.stem.lower().split("_")) <= _GENERIC_FILE_WORDS:
        return path.stem
    if path.name == "weights.safetensors":
        try:
            record = Training.load(path.expanduser().with_name("training.json"))
            return f"{record.model.name}-{record.id[:6]}"
        except InputError:  # The file is missing or is not a training record.
            pass
    return path.stem if path.parent.name in ("", "..", "~") else f"{path.parent.name}/{path.stem}"


def make_factory_label(path: Path, factory_name: str) -> str:
    is_generic = set(factory_name.lower().split("_")) <= _GENERIC_FACTORY_WORDS or factory_name.lower() == path.stem
    return path.stem if is_generic else f"{path.stem}:{factory_name}"
