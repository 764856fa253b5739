"""Opens the data set that the `--dataset` option names."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from epsbench.core.errors import InputError, format_exception, make_unknown_name_error
from epsbench.core.optional_imports import import_optional
from epsbench.data.arrays import read_array_dataset
from epsbench.data.builtin import BuiltinDataset
from epsbench.data.catalog import BUILTIN_DATASETS, HUB_PREFIX
from epsbench.data.encoded_dataset import DecodeOptions, EncodedDataset
from epsbench.data.example_streams import open_stream_source
from epsbench.data.image_folder import ImageFolder
from epsbench.data.parquet import list_parquet_files, open_parquet_dataset
from epsbench.data.split import Dataset


def resolve_data_directory(data_dir: Path | None) -> Path:
    return (data_dir or Path(os.environ.get("EPSBENCH_DATA_DIR") or "~/.cache/epsbench")).expanduser()


def open_dataset(
    name: str, data_dir: Path | None, decode_options: DecodeOptions, image_limit: int | None = None
) -> Dataset:
    """Open `name`: a built-in data set in `data_dir`, hf:NAME, or a path. A stream may end at `image_limit`."""
    dataset = _open_by_name(name, data_dir, image_limit)
    return dataset.with_decode_options(decode_options) if isinstance(dataset, EncodedDataset) else dataset


def _open_hugging_face(name: str, load: Callable[[ModuleType], Any], image_limit: int | None) -> Dataset:
    datasets = import_optional("datasets", extra="hf")
    try:
        source = load(datasets)
    except Exception as error:
        raise InputError(f"datasets could not load {name!r} ({format_exception(error)})") from error
    return open_stream_source(name, source, image_limit)


def _open_by_name(name: str, data_dir: Path | None, image_limit: int | None) -> Dataset:
    if name in BUILTIN_DATASETS:
        return BuiltinDataset(name, resolve_data_directory(data_dir))
    if name.startswith(HUB_PREFIX):
        repository, _, configuration = name.removeprefix(HUB_PREFIX).partition(":")
        return _open_hugging_face(
            Path(repository).name,
            lambda datasets: datasets.load_dataset(repository, configuration or None, streaming=True),
            image_limit,
        )
    path = Path(name).expanduser()
    if (path / "dataset_dict.json").is_file() or all(
        (path / each).is_file() for each in ("state.json", "dataset_info.json")
    ):
        return _open_hugging_face(path.resolve().name, lambda datasets: datasets.load_from_disk(path), image_limit)
    if parquet_files := list_parquet_files(path):
        return open_parquet_dataset(path, parquet_files, image_limit)
    if path.is_dir():
        return ImageFolder(path, DecodeOptions())
    if path.is_file():
        return read_array_dataset(path)
    if path.suffix:
        raise InputError(f"no such file or directory: {path}")
    name_error = make_unknown_name_error("data set", path.name, BUILTIN_DATASETS)
    if len(path.parts) > 1:  # A study file resolves a misspelled built-in name as a path relative to itself.
        raise InputError(f"no such file or directory: {path}, and {name_error}")
    raise name_error
