"""Writes an evaluation's adversarial examples as one .npz file."""

import zipfile
from pathlib import Path

import numpy as np

from epsbench.core.errors import JobError
from epsbench.core.files import write_atomically
from epsbench.data.split import Split


def write_examples(path: Path, shard_paths: list[Path], test: Split) -> None:
    """Concatenate the .npy files `shard_paths` into `path`, one at a time, with the labels and indices of `test`.

    The file is valid as `--dataset` and as `replay.file`. A truncated shard is deleted, so the next run regenerates it.
    """
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (len(test), *test.images.shape)}
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        with archive.open("x_test.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for shard_path in shard_paths:
                try:
                    file.write(np.load(shard_path).tobytes())
                except (ValueError, EOFError):
                    shard_path.unlink()
                    raise JobError(f"{shard_path} is truncated; run the command again to regenerate it") from None
        for name, values in (("y_test", test.labels), ("indices", test.indices)):
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array(file, values.numpy())
