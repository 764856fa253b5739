"""`FileReads` records each data file that the user's code opens, wherever the file is."""

import contextlib
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from epsbench.core.files import compute_file_digest
from epsbench.core.user_code import file_reads
from epsbench.core.user_code.file_reads import FileReads, are_files_unchanged
from epsbench.core.user_code.imports import import_file
from support import write_file


def list_recorded_paths(path):
    """Raise the audit event of `open(path)` without opening the file, and return the paths that were recorded."""
    reads = FileReads()
    with reads.track_files():
        sys.audit("open", str(path), "r", os.O_RDONLY)
    return sorted(reads._read_paths)


@pytest.mark.parametrize(
    "path",
    [
        "/usr/src/app/weights.npy",
        "/usr/local/share/myapp/classes.txt",
        "/etc/myapp/config.toml",
        "/dev/shm/noise.npy",
        "/dev/../srv/noise.npy",
        "/devices/noise.npy",
    ],
)
def test_data_file_in_system_directory_is_recorded(path):
    assert list_recorded_paths(path) == [path]


@pytest.mark.parametrize(
    "path",
    ["/dev/urandom", "/dev/stdin", "/proc/cpuinfo", "/sys/devices/system/cpu/online", np.__file__, contextlib.__file__],
)
def test_pseudo_file_or_library_file_is_not_recorded(path):
    assert list_recorded_paths(path) == []


def test_symlink_into_pseudo_file_system_is_not_recorded():
    Path("mounts").symlink_to("/proc/mounts")
    assert list_recorded_paths("mounts") == []


def test_existing_system_file_is_hashed():
    path = Path("/etc/os-release")
    if not path.is_file():
        pytest.skip(f"{path} does not exist")
    reads = FileReads()
    with reads.track_files():
        path.read_bytes()
    assert reads.compute_digests() == {str(path): compute_file_digest(path)}


def test_changed_or_deleted_input_is_detected():
    path, reads = write_file("input.txt", "1"), FileReads()
    with reads.track_files():
        path.read_text()
    digests = reads.compute_digests()
    assert list(digests) == ["input.txt"]
    assert are_files_unchanged(digests)
    path.write_text("2")
    assert not are_files_unchanged(digests)
    path.unlink()
    assert not are_files_unchanged(digests)


def test_written_file_is_not_an_input():
    reads = FileReads()
    with reads.track_files():
        write_file("log.txt", "1").read_text()
    assert reads.compute_digests() == {}


def test_file_read_after_chdir_is_hashed():
    path, reads = write_file("plugin/input.txt", "1"), FileReads()
    with reads.track_files(), contextlib.chdir("plugin"):
        Path("input.txt").read_text()
    assert reads.compute_digests() == {str(path.resolve()): compute_file_digest(path)}


def test_unreadable_input_does_not_raise_and_changes_once_readable(monkeypatch):
    def raise_permission_error(path):
        raise PermissionError(13, "Permission denied", str(path))

    path, reads = write_file("input.txt", "1"), FileReads()
    with reads.track_files():
        path.read_text()
    readable_digests = reads.compute_digests()
    with monkeypatch.context() as patch:  # chmod would have no effect when the tests run as root.
        patch.setattr(file_reads, "compute_file_digest", raise_permission_error)
        unreadable_digests = reads.compute_digests()
        assert are_files_unchanged(unreadable_digests)
        assert not are_files_unchanged(readable_digests)
    assert not are_files_unchanged(unreadable_digests)


def test_import_file_accepts_helper_module_from_zip_archive():
    with zipfile.ZipFile("helpers.zip", "w") as archive:
        archive.writestr("zipped_helper.py", "VALUE = 3")
    source = """
        import os, sys

        sys.path.insert(0, os.path.join(os.path.dirname(__file__), "helpers.zip"))
        from zipped_helper import VALUE
        """
    assert import_file(write_file("plugin.py", source)).VALUE == 3
