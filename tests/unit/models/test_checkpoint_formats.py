"""Checkpoints load in any common wrapping and file format, or are rejected with the cause."""

import argparse
import os
from pathlib import Path

import numpy as np
import pyautoattack
import pytest
import torch
from model_support import NETWORK_SOURCE
from safetensors.torch import save_file
from torch import nn

import epsbench
from epsbench.core.torch_files import read_torch_file
from support import DIGITS_WEIGHTS, add_prefix, get_usage_error, write_file


@pytest.fixture
def state():
    namespace = {}
    exec(write_file("net.py", NETWORK_SOURCE).read_text(), namespace)
    torch.manual_seed(1)
    return namespace["build"]().state_dict()


def halve_weights(state):
    return {name: tensor // 2 for name, tensor in state.items()}


def get_loaded_digest(**options):
    results = epsbench.run(model="net.py:build", attack="clean", n=8, progress=False, **options)
    return results.records[0].model.weights_sha256


CHECKPOINT_WRAPPERS = {
    "nested": lambda state: {"epoch": 3, "state_dict": state, "optimizer": {"state": {0: {"momentum": torch.ones(3)}}}},
    "module": lambda state: add_prefix("module.", state),
    "compiled and parallel": lambda state: {"net": add_prefix("module._orig_mod.", state)},
    "lightning": lambda state: {
        "state_dict": add_prefix("model.", state),
        "args": argparse.Namespace(lr=1),
        "best": np.float64(1),
    },
    "duplicated": lambda state: {"model": state, "best": state},
    "without counters": lambda state: {name: tensor for name, tensor in state.items() if "num_batches" not in name},
    "in a list": lambda state: [state, 7],
    "double": lambda state: {name: tensor.double() for name, tensor in state.items()},
}


parametrize_file_formats = pytest.mark.parametrize("is_zipped", [True, False], ids=["zip", "before torch 1.6"])


@parametrize_file_formats
@pytest.mark.parametrize("form", CHECKPOINT_WRAPPERS)
def test_wrapped_checkpoint_has_same_digest_as_plain_weights(form, is_zipped, state):
    save_file(dict(state), "plain.safetensors")
    torch.save(CHECKPOINT_WRAPPERS[form](state), "epoch=9.pt", _use_new_zipfile_serialization=is_zipped)
    assert get_loaded_digest(weights="epoch=9.pt") == get_loaded_digest(weights="plain.safetensors")


def test_read_torch_file_matches_torch_load_on_legacy_checkpoints():
    shared = torch.arange(600.0).view(20, 30)
    views = {"full": shared, "view": shared.T[3:, ::2], "empty": torch.ones(0), "weight": nn.Parameter(torch.ones(2))}
    typed_tensors = {
        f"{dtype} {length}": torch.arange(length).to(dtype)
        for dtype in (torch.half, torch.bool, torch.long)
        for length in range(50)
    }
    torch.save(views | typed_tensors, "legacy.pt", _use_new_zipfile_serialization=False)
    for path in Path("legacy.pt"), Path(pyautoattack.__file__).parent / "examples/model_test.pt":
        expected = torch.load(path, map_location="cpu", weights_only=False)
        torch.testing.assert_close(read_torch_file(path), expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_flat", [False, True])
def test_checkpoint_with_several_weight_sets_requires_weights_key(is_flat, state):
    torch.save(halve_weights(state), "ema.pt")
    checkpoint = (
        add_prefix("model.", state) | add_prefix("ema.", halve_weights(state))
        if is_flat
        else {"model": state, "ema": halve_weights(state)}
    )
    torch.save(checkpoint, "both.pt")
    message = get_usage_error("run", "--model", "net.py:build", "--weights", "both.pt")
    assert all(word in message for word in ("model", "ema", "--weights-key"))
    assert get_loaded_digest(weights="both.pt", weights_key="ema") == get_loaded_digest(weights="ema.pt")


@pytest.mark.parametrize(
    ("modify_weights", "message"),
    [
        (lambda state: {name: tensor for name, tensor in state.items() if name != "0.bias"}, "missing 0.bias"),
        (lambda state: state | {"5.weight": torch.ones(1)}, "unexpected 5.weight"),
        (lambda state: add_prefix("model.", state) | {"normalize.mean": torch.ones(1)}, "unexpected normalize.mean"),
        (lambda state: state | {"4.bias": torch.ones(3)}, "4.bias has shape (3,), not (10,)"),
        (lambda state: state | {"4.bias": torch.full((10,), torch.nan)}, "NaN in 4.bias"),
        (lambda state: {"epoch": 1}, "no named tensors"),
    ],
)
def test_mismatched_weights_are_rejected_with_tensor_name(modify_weights, message, state):
    torch.save(modify_weights(dict(state)), "weights.pt")
    assert message in get_usage_error("run", "--model", "net.py:build", "--weights", "weights.pt")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code-executed",)


@parametrize_file_formats
def test_checkpoint_with_system_call_is_rejected_without_running_it(is_zipped, state):
    torch.save({"model": state, "extra": Payload()}, "weights.pt", _use_new_zipfile_serialization=is_zipped)
    assert "mkdir, and loading that could run code" in get_usage_error(
        "run", "--model", "net.py:build", "--weights", "weights.pt"
    )
    assert not Path("code-executed").exists()


@parametrize_file_formats
def test_failed_download_is_rejected_with_its_cause(is_zipped, state):
    torch.save(state, "complete.pt", _use_new_zipfile_serialization=is_zipped)
    contents = {
        "web page": b"\n<!DOCTYPE html><html>Quota exceeded</html>",
        "Git LFS": b"version https://git-lfs.github.com/spec/v1",
        "truncated": Path("complete.pt").read_bytes()[:3000],
        "corrupt": DIGITS_WEIGHTS.read_bytes()[:-10],
    }
    for cause, content in contents.items():
        Path("weights.pt").write_bytes(content)
        message = get_usage_error("run", "--model", "net.py:build", "--weights", "weights.pt")
        assert "weights.pt" in message
        assert cause in message
    assert not Path("runs").exists()
