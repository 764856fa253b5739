"""`--backend`, and the `backend` field of shards, records and cells."""

import json
from pathlib import Path

import pytest

from epsbench.core.records import join_backend_names
from support import CHECKPOINT_ARGS, get_usage_error, invoke_cli, read_tree, run_json, write_file

ARGUMENTS = [*CHECKPOINT_ARGS, "--attack", "fgsm", "--n", 20, "--device", "cpu"]


def list_backends(output):
    return [cell["backend"] for cell in output["cells"]]


def test_forced_backend_has_its_own_shards():
    assert list_backends(run_json(*ARGUMENTS)) == ["folded", "folded"]
    assert run_json(*ARGUMENTS, "--backend", "auto", "--dry-run")["remaining"] == 0
    assert run_json(*ARGUMENTS, "--backend", "reference", "--dry-run")["remaining"] == 2
    assert list_backends(run_json(*ARGUMENTS, "--backend", "reference")) == ["reference", "reference"]
    assert "--backend reference" in Path("runs/report.md").read_text(encoding="utf-8")
    assert list_backends(run_json(*ARGUMENTS)) == ["folded", "folded"]


def test_only_files_with_backend_have_format_2():
    run_json("--defense", "natural", "--epochs", 1, "--attack", "clean", "--n", 20)
    files = [json.loads(path.read_bytes()) for path in Path("runs").rglob("*.json")]
    kinds = {(fields.get("kind"), fields["format"], "backend" in fields) for fields in files}
    assert kinds == {("training", 1, False), ("evaluation", 2, True), (None, 2, True)}


def test_repeated_run_leaves_format_1_files_unchanged():
    run_json(*ARGUMENTS)
    for path in Path("runs").rglob("*.json"):
        fields = json.loads(path.read_bytes())
        del fields["backend"]
        path.write_text(json.dumps(fields | {"format": 1}))
    before = read_tree("runs/shards") | read_tree("runs/records")
    assert list_backends(run_json(*ARGUMENTS)) == [None, None]
    assert read_tree("runs/shards") | read_tree("runs/records") == before


@pytest.mark.parametrize(
    ("backends", "expected"),
    [
        ([None, None], None),
        (["folded", "folded"], "folded"),
        (["folded", "cuda-graphs+folded"], "cuda-graphs+folded"),
        ([None, "folded"], "folded+unknown"),
    ],
)
def test_record_names_backend_of_every_shard(backends, expected):
    assert join_backend_names(backends) == expected


def test_forced_backend_that_does_not_apply_exits_2_before_any_work():
    source = """
        import torch
        class Branching(torch.nn.Linear):
            def forward(self, images):
                return super().forward(images.flatten(1) if images.max() < 2 else images.flatten(1) / 255)
        def build():
            return Branching(64, 10)
    """
    write_file("net.py", source)
    arguments = ["--model", "net.py:build", "--defense", "natural", "--backend", "folded", "--device", "cpu"]
    assert "cannot use backend=folded: the model cannot be traced" in get_usage_error("run", *arguments)
    assert not Path("runs").exists()


def test_check_accepts_backend_and_stores_format_1_baseline():
    invoke_cli("check", "baseline.json", "--update", *ARGUMENTS)
    assert json.loads(Path("baseline.json").read_bytes())["format"] == 1
    invoke_cli("check", "baseline.json", "--backend", "reference", "--device", "cpu")
