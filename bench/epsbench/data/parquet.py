"""Reads a parquet file of images and labels, or a directory of them in the layout of a Hugging Face repository."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from epsbench.core.errors import InputError, format_exception
from epsbench.core.optional_imports import import_optional
from epsbench.data.example_streams import convert_example, find_columns, list_test_splits
from epsbench.data.split import TEST_SPLIT_NAMES, TRAIN_SPLIT_NAMES, Dataset
from epsbench.data.spooling import Chunk, open_streams

_MAX_SUBDIRECTORY_COUNT = 8  # More are the classes of an image folder, which would be slow to search.
_BATCH_ROW_COUNT = 64
_READ_BUFFER_BYTES = 2**20


def list_parquet_files(path: Path) -> list[Path]:
    """Return `path` if it is a parquet file, or the parquet files in that directory or in its few subdirectories."""
    if path.is_file():
        with path.open("rb") as file:
            return [path] if file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet" else []
    subdirectories = list(path.glob("[!.]*/"))
    directories = [path, *subdirectories] if len(subdirectories) <= _MAX_SUBDIRECTORY_COUNT else [path]
    return sorted({file for directory in directories for file in directory.glob("[!.]*.parquet")})


def open_parquet_dataset(path: Path, files: list[Path], image_limit: int | None) -> Dataset:
    """Open `files`, which are under `path`. A file whose name has no split, or that is `path` itself, is test data."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        words = re.split(r"[^a-z]+", file.relative_to(path).as_posix().lower())
        split = next((name for name in (*TRAIN_SPLIT_NAMES, *TEST_SPLIT_NAMES) if name in words), "test")
        splits.setdefault(split, []).append(file)
    if any(len({file.parent for file in split_files}) > 1 for split_files in splits.values()):
        raise InputError(f"{path} has parquet files of one split in several directories; pass one of those")
    test_names = list_test_splits(splits, path.name)
    test = next((splits[name] for name in test_names if not _is_unlabeled(splits[name])), splits[test_names[0]])
    train = next((partial(_iterate_chunks, splits[name]) for name in TRAIN_SPLIT_NAMES if name in splits), None)
    return open_streams(
        path.resolve().name, partial(_iterate_chunks, test), train, _read_class_names(test[0]), image_limit
    )


def _open_file(path: Path) -> Any:
    parquet = import_optional("pyarrow.parquet", extra="parquet")
    try:
        # Without these options a whole row group is read at once, which may be the whole file.
        return parquet.ParquetFile(path, pre_buffer=False, buffer_size=_READ_BUFFER_BYTES)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is corrupt or is not a parquet file ({format_exception(error)})") from error


def _iterate_chunks(files: list[Path]) -> Iterator[Chunk]:
    for path in files:
        with _open_file(path) as file:
            columns = find_columns(file.schema_arrow.names)
            for batch in file.iter_batches(_BATCH_ROW_COUNT, columns=list(columns), use_threads=False):
                for image, label in zip(*(batch[name].to_pylist() for name in columns), strict=True):
                    yield convert_example(image, label, path.parent)


def _is_unlabeled(files: list[Path]) -> bool:
    return [list(labels) for _, labels in islice(_iterate_chunks(files), 1)] == [[-1]]


def _read_class_names(path: Path) -> list[str] | None:
    """Return the names that Hugging Face stores in the schema's metadata, if it has any."""
    with _open_file(path) as file:
        schema = file.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return features.get(find_columns(schema.names)[1], {}).get("names")
