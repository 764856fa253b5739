"""Input over the documented limits is rejected with its cause, in a process with too little memory to load it."""

import json
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import write_file

MEMORY_LIMITED_SCRIPT = """
import json, resource, sys
import epsbench.api
from click.testing import CliRunner
from epsbench.cli import main

resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
results = (CliRunner().invoke(main, ["run", *line.split()], catch_exceptions=False) for line in sys.argv[1:])
print(json.dumps([(result.exit_code, result.stderr) for result in results]))
"""
MODEL_ARGS = "--model net.py:build --attack fgsm --dataset"
EXPECTED_ERRORS = {
    f"{MODEL_ARGS} terabyte-header.npz": "does not fit in memory",
    f"{MODEL_ARGS} twenty-gib.npy": "20 GiB, over the limit of 16",
    f"{MODEL_ARGS} wide.npz": "2100×2100 images, over the limit of 2048×2048",
    f"{MODEL_ARGS} labels.npz": "labels must be integers from 0 to 99999",
    f"{MODEL_ARGS} 400-megapixels --image-size 32": "exceeds limit of 178956970 pixels",
    f"{MODEL_ARGS} 170-megapixels": "13000×13000 is over the limit of 2048×2048",
    f"{MODEL_ARGS} narrow --image-size 224": "2×60000, which resizes to over the limit",
    f"{MODEL_ARGS} photos --image-size 100000": "over the limit of 2048×2048",
    f"{MODEL_ARGS} numbered": "99999999 is over the limit",
    "--arch small-cnn --weights header.safetensors": "header too large",
    "--study grid.toml": "1,000,000,000 trainings, over the limit of 100,000",
    "--defense natural --arch wrn-1000-1000": "2 billion parameters",
    "--defense natural --arch wrn-100000-1": "1,000 layers",
    "--defense natural --epochs 1000000000": "less than or equal to 100000",
    "--defense natural --eps 1e-999999999": "over the limit of 99",
    "--defense natural --attack eps-sweep --set eps-sweep.eps=" + ",".join(f"{k}/999" for k in range(257)): "most 256",
}
ACCEPTED_ARGS = f"{MODEL_ARGS} photos --image-size 224"


def write_npy_header(file, *shape):
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})


def write_blank_png(path, width, height):
    """Write a PNG with one bit per pixel, so that the test itself needs little memory."""

    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    rows = zlib.compress(bytes((1 + -(-width // 8)) * height), 1)
    write_file(path, "").write_bytes(
        b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR" + header) + encode_chunk(b"IDAT" + rows) + encode_chunk(b"IEND")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits allocations on Linux only")
def test_oversized_input_is_rejected_under_memory_limit():
    write_file(
        "net.py",
        """
        from torch import nn

        def build():
            return nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        """,
    )
    with zipfile.ZipFile("terabyte-header.npz", "w") as archive, archive.open("x_test.npy", "w") as file:
        write_npy_header(file, 10**7, 3, 224, 224)
    with Path("twenty-gib.npy").open("wb") as file:
        write_npy_header(file, 20 * 2**20, 32, 32)
        file.truncate(20 * 2**30)  # A sparse file.
    np.savez_compressed("wide.npz", x_test=np.zeros((2, 3, 2100, 2100), np.uint8), y_test=[0, 1])
    np.savez("labels.npz", x_test=np.zeros((2, 3, 8, 8), np.uint8), y_test=[0, 10**9])
    for label in "0", "99999999":
        write_blank_png(f"numbered/{label}/a.png", 8, 8)
    for label in "ab":
        write_blank_png(f"400-megapixels/{label}/a.png", 20_000, 20_000)
        write_blank_png(f"170-megapixels/{label}/a.png", 13_000, 13_000)
        write_blank_png(f"narrow/{label}/a.png", 2, 60_000)
        Image.new("RGB", (6000, 4000), "teal").save(write_file(f"photos/{label}/24-megapixels.jpg", ""))
    Path("header.safetensors").write_bytes(struct.pack("<Q", 2**40) + b"{}")
    values = list(range(1, 1001))
    write_file(
        "grid.toml", f"[[defenses]]\nname = 'trades'\ngrid = {{ beta = {values}, steps = {values}, awp = {values} }}"
    )

    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *EXPECTED_ERRORS, ACCEPTED_ARGS], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    *rejections, (status, stderr) = json.loads(process.stdout)
    assert status == 0, stderr
    for (arguments, expected_message), (status, stderr) in zip(EXPECTED_ERRORS.items(), rejections, strict=True):
        assert (status, stderr.count("\n")) == (2, 1), (arguments, stderr)
        assert expected_message in stderr
