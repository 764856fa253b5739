"""Classifies a module or file as built into epsbench, part of an installed library, or the user's code."""

import sysconfig
from functools import cache
from pathlib import Path

BUILT_IN_PACKAGES = ("epsbench", "epsbench_attacks", "epsbench_defenses")
_LIBRARY_ROOTS = tuple(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))


def get_package(module_name: str | None) -> str:
    """Return the top-level package of `module_name`."""
    return (module_name or "").partition(".")[0]


def is_built_in(cls: type) -> bool:
    return get_package(cls.__module__) in BUILT_IN_PACKAGES


@cache
def is_library_file(file_name: str) -> bool:
    """Return whether `file_name` belongs to the standard library or to an installed package."""
    if file_name.startswith("<frozen"):
        return True
    path = Path(file_name).resolve()
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, _LIBRARY_ROOTS))
