"""Tests the removal of directories from published records."""

import pytest

import epsbench
from epsbench.reporting.redaction import redact_paths
from support import (
    make_linear_problem,
)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("/home/ann/w.pt", "w.pt"),
        ("~ann/runs/epoch=9.ckpt", "epoch=9.ckpt"),
        ("../../ann/net.py:build", "net.py:build"),
        ("'C:\\Users\\Ann Lee\\w.pt'", "w.pt"),
        ("'\\\\server\\ann\\w.pt'", "w.pt"),
        ("timm:local-dir:/home/ann/model", "timm:local-dir:model"),
        ("/data/ann/images/", "images/"),
        ("a.x=/home/ann/x.npy,/home/ann/y.npy", "a.x=x.npy,y.npy"),
        *(
            (unchanged, unchanged)
            for unchanged in ("8/255", "'a.x=2 /255'", "models/w.pt", "timm:hf-hub:timm/x", "https://a.b/c")
        ),
    ],
)
def test_redaction_keeps_only_last_path_component(argument, expected):
    record = epsbench.evaluate(*make_linear_problem(n=4), eps=0, attack="clean").records[0]
    redacted = redact_paths(record.model_copy(update={"command": f"bench run --weights {argument}"}))
    assert redacted.command == f"bench run --weights {expected}"
