"""Finds and hashes the source files that a module depends on, without importing any of them."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from epsbench.core.files import compute_digest, compute_file_digest
from epsbench.core.user_code.locations import BUILT_IN_PACKAGES, get_package, is_library_file

_UNHASHED_PACKAGES = (*BUILT_IN_PACKAGES, "torch", "pydantic")


def compute_source_digest(module_names: Iterable[str], installed_package: str | None = None) -> str:
    """Hash the contents of the files that `find_source_files` returns. Their paths are not hashed."""
    return compute_digest(sorted(map(compute_file_digest, find_source_files(module_names, installed_package))))


def find_source_files(module_names: Iterable[str], installed_package: str | None = None) -> set[Path]:
    """Return the files of the loaded modules `module_names`, and of all the user's modules that they import.

    Imports inside functions count, whether or not they have run. A module of an installed library is included only if
    it is in `module_names`, or if it is imported and belongs to `installed_package`.
    """
    pending = []
    for name in module_names:
        module_variables = vars(sys.modules[name]) if name in sys.modules else {}
        if get_package(name) not in _UNHASHED_PACKAGES and module_variables.get("__file__"):
            pending.append((Path(module_variables["__file__"]), module_variables.get("__package__") or ""))
    source_files: set[Path] = set()
    while pending:
        path, package = pending.pop()
        if path in source_files or not path.is_file():
            continue
        source_files.add(path)
        if path.suffix != ".py" or (is_library_file(str(path)) and get_package(package) != installed_package):
            continue
        pending += [
            (imported_path, imported_package)
            for name in _list_imports(path.read_bytes(), package)
            for imported_path, imported_package in _locate_module(name)
            if get_package(name) == installed_package or not is_library_file(str(imported_path))
        ]
    return source_files


@cache
def _list_imports(source: bytes, package: str) -> set[str]:
    """Return the absolute names that `source` may import. `from a import b` gives `a.b`, which need not be a module."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # Python raises the same error if the file is ever imported.
        return set()
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: len(package.split(".")) + 1 - node.level] if node.level else []
            names.update(".".join(filter(None, [*parents, node.module, alias.name])) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names.update(arg.value for arg in node.args if isinstance(arg, ast.Constant) and isinstance(arg.value, str))
    return {name for name in names if get_package(name).isidentifier() and get_package(name) not in _UNHASHED_PACKAGES}


def _locate_module(name: str) -> Iterator[tuple[Path, str]]:
    """Yield the candidate files of the module `name` and of each parent package, each with the name of its package."""
    package, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # A module without a spec, such as __main__.
        return
    if spec is None:
        return
    directories = [Path(location) for location in spec.submodule_search_locations or ()]
    if spec.has_location and spec.origin:
        yield Path(spec.origin), package if directories else ""
    for part in parts:
        for directory in directories:
            yield directory / f"{part}.py", package
            yield directory / part / "__init__.py", f"{package}.{part}"
        package, directories = f"{package}.{part}", [directory / part for directory in directories]
