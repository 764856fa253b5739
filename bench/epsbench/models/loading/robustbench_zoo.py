"""Loads models from RobustBench, and provides its ImageNet evaluation protocol."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from torch import nn

from epsbench.core.errors import InputError, format_exception, make_unknown_name_error
from epsbench.core.optional_imports import import_optional
from epsbench.core.torch_files import read_torch_file

IMAGENET_EPS = "4/255"
_PUBLISHED_KEYS = ("clean_acc", "autoattack_acc", "external", "corruptions_acc", "eps")


@dataclass(frozen=True)
class ZooEntry:
    """Identifies one checkpoint. RobustBench reuses `name` for a paper's models on every data set and threat."""

    dataset: str
    threat: str
    name: str

    def __str__(self) -> str:
        return f"{self.dataset}/{self.threat}/{self.name}"


def find_entry(qualified_name: str, get_dataset: Callable[[], str], norm: str) -> ZooEntry:
    """Return the entry for `[DATASET/][THREAT/]NAME`. If several match, `get_dataset()` and `norm` select one."""
    *qualifiers, name = qualified_name.split("/")
    zoo = _import_robustbench("model_zoo").model_dicts
    entries = [
        ZooEntry(dataset.value, threat.value, name)
        for dataset in zoo
        for threat in zoo[dataset]
        if name in zoo[dataset][threat]
    ]
    if not entries:
        known_names = {key for threats in zoo.values() for models in threats.values() for key in models}
        error = make_unknown_name_error("RobustBench model", name, known_names)
        # The full list of names is too long for a message, so only the nearest matches are kept.
        raise InputError(str(error).partition(" Choose from")[0])
    matches = [entry for entry in entries if set(map(str.lower, qualifiers)) <= {entry.dataset, entry.threat.lower()}]
    if len({entry.dataset for entry in matches}) > 1:
        matches = [entry for entry in matches if entry.dataset == get_dataset()]
    if len(matches) > 1:
        matches = [entry for entry in matches if entry.threat.lower() == norm]
    if len(matches) != 1:
        raise InputError(
            f"robustbench:{qualified_name} does not identify one model for this data set and norm={norm}. "
            f"Specify one of: {', '.join(f'robustbench:{entry}' for entry in entries)}"
        )
    return matches[0]


def build_robustbench_model(entry: ZooEntry, model_directory: Path) -> nn.Module:
    """Load `entry` with RobustBench's own loader, which downloads the files that `model_directory` lacks."""
    missing_paths = [path for path in _list_weight_paths(entry, model_directory) if not path.exists()]
    try:
        # RobustBench's call to torch.load rejects the many entries that were saved before torch 1.6.
        with redirect_stdout(sys.stderr), patch("torch.load", lambda file, **_: read_torch_file(Path(file))):
            return _import_robustbench("utils").load_model(entry.name, model_directory, entry.dataset, entry.threat)
    except Exception as error:
        if not missing_paths and isinstance(error, InputError):
            raise
        for path in missing_paths:  # A failed download may have left a web page there.
            path.unlink(missing_ok=True)
        advice = (
            f" Download it manually and save it as {' and '.join(map(str, missing_paths))}" if missing_paths else ""
        )
        raise InputError(f"RobustBench could not load {entry} ({format_exception(error)}).{advice}") from error


def read_published_figures(entry: ZooEntry, directory: Path) -> dict[str, str]:
    """Return the figures of `entry` in `directory`, which is RobustBench's model_info or its repository."""
    relative_path = Path(entry.dataset, entry.threat, f"{entry.name}.json")
    paths = [directory.expanduser() / parent / relative_path for parent in ("", "model_info")]
    try:
        fields = json.loads(next(filter(Path.is_file, paths), paths[0]).read_bytes())
        return {key: str(fields[key]) for key in _PUBLISHED_KEYS if fields.get(key) is not None}
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(
            f"cannot read {relative_path} in --model-info {directory} ({format_exception(error)})"
        ) from error


def get_preprocessing(entry: ZooEntry) -> Any:
    """Return the torchvision transform of the ImageNet model `entry`, from a PIL image to a tensor."""
    enums = _import_robustbench("model_zoo.enums")
    dataset, threat = enums.BenchmarkDataset(entry.dataset), enums.ThreatModel(entry.threat)
    return _import_robustbench("data").get_preprocessing(dataset, threat, entry.name, None)


def list_imagenet_files() -> tuple[str, ...]:
    """Return the 5,000 validation files of RobustBench's protocol, as CLASS/FILE, in its order."""
    return tuple((files(_import_robustbench("")) / "helper_files" / "imagenet_test_image_ids.txt").read_text().split())


def _list_weight_paths(entry: ZooEntry, model_directory: Path) -> list[Path]:
    enums = _import_robustbench("model_zoo.enums")
    models = _import_robustbench("model_zoo").model_dicts[enums.BenchmarkDataset(entry.dataset)]
    file_ids = models[enums.ThreatModel(entry.threat)][entry.name]["gdrive_id"]
    path = model_directory / entry.dataset / entry.threat / f"{entry.name}.pt"
    # An ensemble has one file per member.
    return [Path(f"{path}_m{index}.pt") for index in range(len(file_ids))] if isinstance(file_ids, list) else [path]


def _import_robustbench(submodule: str) -> ModuleType:
    # robustbench imports `autoattack`, which its own dependency installs as `pyautoattack`.
    for suffix in ("", ".state"):
        sys.modules.setdefault(f"autoattack{suffix}", import_module(f"pyautoattack{suffix}"))
    return import_optional(f"robustbench.{submodule}".rstrip("."))
