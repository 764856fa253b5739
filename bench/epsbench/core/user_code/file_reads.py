"""Records the files that the user's code reads, so that a result is not reused after one of them changes."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from epsbench.core.files import compute_file_digest
from epsbench.core.user_code.locations import BUILT_IN_PACKAGES, get_package, is_library_file

# /dev/shm holds ordinary files, such as a data set that was copied into memory.
_PSEUDO_FILE_PATTERN = re.compile(r"/(dev/(?!shm/)|proc/|sys/)")
_READER_MODULES = ("epsbench.core.arrays", "epsbench.core.torch_files")
"""These read files for their caller, as a library does."""


@dataclass(eq=False)
class FileReads:
    """The files that the user's code has opened. Stack frames of `installed_package` count as the user's code."""

    installed_package: str | None = None
    _read_paths: set[str] = field(default_factory=set)
    _written_paths: set[str] = field(default_factory=set)
    _initial_cwd: Path | None = None

    @contextmanager
    def track_files(self) -> Iterator[None]:
        _install_audit_hook()
        self._initial_cwd = Path.cwd()
        _active_trackers.append(self)
        try:
            yield
        finally:
            _active_trackers.remove(self)

    def compute_digests(self) -> dict[str, str]:
        """Return each input file's digest by path. A file that the code also writes, such as a log, is not an input."""
        return compute_input_digests(sorted(self._read_paths - self._written_paths))

    def add_file(self, path: str, open_flags: int, frame: FrameType | None) -> None:
        """Record `path` if the innermost non-library frame, searching outward from `frame`, is the user's code."""
        while frame:
            module_name = frame.f_globals.get("__name__")
            if (package := get_package(module_name)) in BUILT_IN_PACKAGES:
                if module_name not in _READER_MODULES:
                    return
            elif package == self.installed_package or not is_library_file(frame.f_code.co_filename):
                paths = self._written_paths if open_flags & (os.O_WRONLY | os.O_RDWR) else self._read_paths
                # A relative path is later resolved against the run's working directory, so it is invalid after a chdir.
                paths.add(path if Path.cwd() == self._initial_cwd else str(Path(path).absolute()))
                return
            frame = frame.f_back


def compute_input_digests(paths: Iterable[str]) -> dict[str, str]:
    """Return the digest of each file in `paths`, by path.

    An absent or unreadable file gets a marker instead of a digest, so it counts as changed once it can be read.
    """
    digests = {}
    for path in paths:
        try:
            digests[path] = compute_file_digest(Path(path)) if Path(path).is_file() else "absent"
        except OSError as error:
            digests[path] = f"unreadable (errno {error.errno})"
    return digests


def are_files_unchanged(digests: Mapping[str, str]) -> bool:
    return compute_input_digests(digests) == digests


_active_trackers: list[FileReads] = []


@cache
def _install_audit_hook() -> None:
    """Install the hook once. It cannot be removed, so it does nothing while `_active_trackers` is empty."""
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    # The arguments of an "open" event are (path or file descriptor, mode, flags).
    if event != "open" or not _active_trackers or isinstance(arguments[0], int):
        return
    path = os.fsdecode(arguments[0])
    if path.endswith(".pyc"):
        try:
            path = source_from_cache(path)
        except ValueError:  # Bytecode without a source file.
            return
    if _can_be_input(os.path.abspath(path)):  # noqa: PTH100  (`Path.absolute` does not collapse "..".)
        for tracker in _active_trackers:
            tracker.add_file(path, arguments[2], sys._getframe(1))


@cache
def _can_be_input(absolute_path: str) -> bool:
    """Return False only for installed libraries and pseudo file systems. /usr and /etc may hold the user's data."""
    is_pseudo_file = any(map(_PSEUDO_FILE_PATTERN.match, (absolute_path, os.path.realpath(absolute_path))))
    return not (is_pseudo_file or is_library_file(absolute_path))
