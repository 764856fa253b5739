"""Imports the user's Python files, each with the helper modules of its own directory."""

import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from epsbench.core.errors import InputError, format_exception
from epsbench.core.files import compute_digest
from epsbench.core.user_code.file_reads import FileReads, are_files_unchanged, compute_input_digests
from epsbench.core.user_code.locations import BUILT_IN_PACKAGES, get_package, is_library_file
from epsbench.core.user_code.source_hashing import find_source_files

_MODULE_PREFIX = "epsbench_user_"
_ENVIRONMENT_READ_PATTERN = re.compile(rb"""(?:environ|getenv)[.\w]*[\[(]\s*["'](\w+)["']""")


@dataclass(eq=False)
class _ImportScope:
    """The import state of the files in one directory.

    `search_paths` is the directory, followed by the entries that its files have added to `sys.path`. `modules` were
    imported from those paths. `input_digests` maps each source or data file that they were loaded from to its digest,
    and `environment` maps each environment variable that they read to its value at import time. `data_digests` maps
    the name of each module that `import_file` has executed to the digests of the data files that it read.
    """

    search_paths: list[str]
    modules: dict[str, ModuleType] = field(default_factory=dict)
    input_digests: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str | None] = field(default_factory=dict)
    data_digests: dict[str, list[str]] = field(default_factory=dict)
    is_on_sys_path: bool = False


_scopes: dict[Path, _ImportScope] = {}
_active_scopes: list[_ImportScope] = []


def import_file(path: Path) -> ModuleType:
    """Return the file at `path` as a module.

    The file and its helper modules are executed again only after a change to a file or an environment variable that
    they read, because a file may register a class or an operator, and a second registration fails.
    """
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    path = path.resolve()
    scope, module_name = _get_scope(path.parent), f"{_MODULE_PREFIX}{compute_digest(str(path))[:16]}"
    is_environment_unchanged = all(os.environ.get(key) == value for key, value in scope.environment.items())
    if not (is_environment_unchanged and are_files_unchanged(scope.input_digests)):
        _remove_modules(name for name, module in scope.modules.items() if sys.modules.get(name) is module)
        scope.modules, scope.input_digests, scope.data_digests, scope.environment = {}, {}, {}, {}
    if module_name not in scope.data_digests:
        _execute_file(path, module_name, scope)
    return sys.modules[module_name]


def _execute_file(path: Path, module_name: str, scope: _ImportScope) -> None:
    importlib.invalidate_caches()
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__, reads = str(path), FileReads()
    with use_import_scope(path.parent):
        try:
            with reads.track_files():
                # Cached bytecode is not used, since it misses an edit that keeps the file's size and mtime second.
                exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise InputError(f"importing {path} failed with {format_exception(error)}") from error
        finally:
            source_files, read_digests = find_source_files([module_name]), reads.compute_digests()
            scope.input_digests |= compute_input_digests(map(str, source_files)) | read_digests
    scope.environment |= {
        key.decode(): os.environ.get(key.decode())
        for source_file in source_files
        for key in _ENVIRONMENT_READ_PATTERN.findall(source_file.read_bytes())
    }
    scope.data_digests[module_name] = sorted(
        digest for name, digest in read_digests.items() if not name.endswith(".py")
    )


def get_import_directory(cls: type) -> Path | None:
    """Return the directory of the file that defines `cls`, if `import_file` loaded it."""
    if not cls.__module__.startswith(_MODULE_PREFIX):
        return None
    return Path(str(sys.modules[cls.__module__].__file__)).parent


def list_import_data_digests(cls: type) -> list[str]:
    """Return the digests of the data files that the module of `cls` read while `import_file` executed it."""
    directory = get_import_directory(cls)
    return _get_scope(directory).data_digests.get(cls.__module__, []) if directory else []


@contextmanager
def use_import_scope(directory: Path | None) -> Iterator[None]:
    """Resolve imports against `directory` first, even if another directory has loaded modules of the same names."""
    if directory is None:
        yield
        return
    scope = _get_scope(directory)
    other_scopes = [other for other in _scopes.values() if other is not scope and other not in _active_scopes]
    hidden_modules = _remove_modules(_list_conflicting_modules(scope, other_scopes))
    sys.modules.update({name: module for name, module in scope.modules.items() if name not in sys.modules})
    saved_path, saved_module_names, saved_dont_write_bytecode = (
        list(sys.path),
        set(sys.modules),
        sys.dont_write_bytecode,
    )
    other_directories = {other.search_paths[0] for other in other_scopes if other.is_on_sys_path}
    sys.path[:] = [*scope.search_paths, *(entry for entry in sys.path if entry not in other_directories)]
    initial_path = set(sys.path)
    sys.dont_write_bytecode = True
    _active_scopes.append(scope)
    try:
        yield
    finally:
        _active_scopes.pop()
        scope.search_paths += [entry for entry in dict.fromkeys(sys.path) if entry not in initial_path]
        new_names = [name for name in sys.modules.keys() - saved_module_names if _is_found_in(name, scope.search_paths)]
        scope.modules |= {name: sys.modules[name] for name in new_names}
        new_files = filter(None, (getattr(sys.modules[name], "__file__", None) for name in new_names))
        scope.input_digests = compute_input_digests(new_files) | scope.input_digests
        hidden_packages = set(map(get_package, hidden_modules))
        _remove_modules(name for name in scope.modules if get_package(name) in hidden_packages)
        sys.modules.update(hidden_modules)
        sys.path[:], sys.dont_write_bytecode = saved_path, saved_dont_write_bytecode
        if not _active_scopes and str(directory) not in sys.path:  # For lazy imports outside the scope.
            sys.path.append(str(directory))
            scope.is_on_sys_path = True


def _get_scope(directory: Path) -> _ImportScope:
    return _scopes.setdefault(directory, _ImportScope([str(directory)]))


def _list_conflicting_modules(scope: _ImportScope, other_scopes: list[_ImportScope]) -> list[str]:
    """Return the names of the loaded modules that belong to `other_scopes`, or that shadow a module of `scope`."""
    packages = {
        get_package(name)
        for other in other_scopes
        for name, module in other.modules.items()
        if sys.modules.get(name) is module
    }
    local_names = {path.stem for entry in scope.search_paths for path in Path(entry).glob("*.py")}
    local_names |= {path.parent.name for entry in scope.search_paths for path in Path(entry).glob("*/__init__.py")}
    local_names |= set(map(get_package, scope.modules))
    local_names -= {"__main__", *BUILT_IN_PACKAGES}
    for name in [name for name in sys.modules if get_package(name) in local_names]:
        file_name = getattr(sys.modules[name], "__file__", None)
        if file_name and not is_library_file(file_name) and not _is_found_in(name, scope.search_paths):
            packages.add(get_package(name))
    return [name for name in sys.modules if get_package(name) in packages]


def _is_found_in(name: str, search_paths: list[str]) -> bool:
    """Return whether the top-level package of the loaded module `name` comes from one of `search_paths`."""
    module_variables = getattr(sys.modules.get(name), "__dict__", {})
    file_name, package = module_variables.get("__file__"), get_package(name)
    if package in BUILT_IN_PACKAGES or (file_name and is_library_file(file_name)):
        return False
    roots = [Path(entry).resolve() / package for entry in search_paths]
    if file_name is None:  # A namespace package has no file.
        return "__path__" in module_variables and any(root.is_dir() for root in roots)
    path = Path(file_name).resolve()
    return any(path.is_relative_to(root) or path == root.with_name(f"{package}.py") for root in roots)


def _remove_modules(names: Iterable[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(names) if name in sys.modules}
