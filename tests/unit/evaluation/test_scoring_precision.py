"""Scoring uses IEEE float32 regardless of the caller's torch backend settings."""

from functools import partial

import pytest
import torch

import epsbench
from epsbench.runtime.precision import use_ieee_float32
from support import run_quietly


def get_backend_settings():
    backends = torch.backends
    scopes = [backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    return [scope.fp32_precision for scope in scopes], backends.cudnn.deterministic, backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends, "fp32_precision", "tf32"),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        (torch.backends.cudnn, "deterministic", True),
    ],
)
def test_scoring_uses_ieee_float32_and_restores_backend_settings(owner, name, value, monkeypatch, request):
    request.addfinalizer(partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, value)
    expected, training_settings = get_backend_settings(), []
    with use_ieee_float32():
        assert set(get_backend_settings()[0]) == {"ieee"}
    monkeypatch.setattr(epsbench.Objective, "start_epoch", lambda *_: training_settings.append(get_backend_settings()))
    assert not run_quietly(defense="natural", epochs=1, attack="fgsm", n=10).failures
    assert get_backend_settings() == expected
    assert training_settings == [(*expected[:2], not expected[1])]
