"""Hashes the code and data of the user's plugins, for the cache keys in `planning.cache_keys`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from epsbench.core.files import compute_digest, compute_file_digest
from epsbench.core.plugin import Plugin
from epsbench.core.settings import Settings
from epsbench.core.user_code.imports import get_import_directory, list_import_data_digests, use_import_scope
from epsbench.core.user_code.locations import get_package, is_built_in
from epsbench.core.user_code.source_hashing import compute_source_digest
from epsbench.core.user_code.value_hashing import compute_value_digest

_STANDARD_BASE_MODULES = ("abc", "builtins", "typing")
_state_aliases: dict[str, str] = {}
"""Maps the digest of a plugin's in-memory state after a run to its digest before that run."""


def compute_plugin_digest(plugin: Plugin) -> str:
    """Hash the source files and loaded code of a user's `plugin`, and the files that it names. Built-ins give ""."""
    cls = type(plugin)
    if is_built_in(cls):
        return ""
    base_versions = sorted(base.version for base in cls.__mro__ if issubclass(base, Plugin) and is_built_in(base))
    file_digests = [_hash_path(path) for name, value in plugin for path in _find_named_paths(name, value)]
    file_digests += list_import_data_digests(cls)
    return compute_digest(compute_plugin_source_digest(cls), _compute_state_digest(cls), base_versions, file_digests)


def compute_plugin_source_digest(cls: type[Plugin]) -> str:
    """Hash the source files of the user's plugin `cls`. The digest is the same in every process."""
    module_names = [base.__module__ for base in cls.__mro__ if base.__module__ not in _STANDARD_BASE_MODULES]
    with use_import_scope(get_import_directory(cls)):
        return compute_source_digest(module_names, get_package(cls.__module__))


@contextmanager
def ignore_state_changes(classes: Iterable[type[Plugin]]) -> Iterator[None]:
    """Keep the digests of `classes` although they change their own globals, such as a counter, within the block."""
    initial_digests = {cls: _compute_state_digest(cls) for cls in classes}
    try:
        yield
    finally:
        for cls, initial_digest in initial_digests.items():
            _state_aliases[compute_value_digest(cls)] = initial_digest


def _compute_state_digest(cls: type[Plugin]) -> str:
    """Hash the loaded code of `cls`, and the values that it reads."""
    digest = compute_value_digest(cls)
    return _state_aliases.get(digest, digest)


def _find_named_paths(setting: str, value: Any) -> Iterator[Path]:
    """Yield the existing files and directories that the `value` of `setting` names."""
    if isinstance(value, Mapping | Settings):
        for name, item in dict(value).items():
            yield from _find_named_paths(str(name), item)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value if isinstance(value, list | tuple) else sorted(value, key=str):
            yield from _find_named_paths(setting, item)
    elif isinstance(value, str | Path):
        path = Path(value).expanduser() if str(value).startswith("~/") else Path(value)
        # A word such as mode="train" does not name the directory train/, and "." contains the workspace itself.
        is_path_like = isinstance(value, Path) or "/" in value or setting.endswith(("dir", "directory", "path"))
        if path.is_file() or (is_path_like and path.is_dir() and not Path.cwd().is_relative_to(path.resolve())):
            yield path


def _hash_path(path: Path) -> str:
    """Hash a file by its content, and a directory, which may be large, by its files' names, sizes and times."""
    if path.is_file():
        return compute_file_digest(path)
    files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
    return compute_digest([(file.relative_to(path), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
