"""Files that commit 278d05e stored open whole, and the work in them is reused."""

import json
import shutil
from pathlib import Path

import pytest

import epsbench
from epsbench.checking.baseline import Baseline
from epsbench.core.records import Shard, load_record
from support import ROOT, invoke_cli, read_tree, run_json

FIXTURES = ROOT / "tests" / "fixtures" / "format1"
FINISHED_ARGUMENTS = [
    *("--defense", "pgd", "--arch", "small-cnn-silu", "--epochs", 8, "--n", 40, "--set", "pgd.steps=2"),
    *("--set", "recipe.train_images=600", "--set", "recipe.validation=30", "--out", "workspace"),
]
UNFINISHED_OPTIONS = {
    "defense": "ssds-p",
    "epochs": 3,
    "n": 40,
    "attack": "clean",
    "set": {"recipe.train_images": 200, "recipe.validation": 20},
    "progress": False,
}


@pytest.fixture(autouse=True)
def stored_files(temporary_cwd):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("pattern", "load"),
    [
        ("workspace/records/*.json", load_record),
        ("workspace/trainings/*/training.json", load_record),
        ("workspace/shards/*.json", Shard.load),
        ("results/**/*.json", load_record),
        ("baselines/*.json", Baseline.load),
    ],
)
def test_json_files_load_with_every_field(pattern, load):
    paths = list(Path().glob(pattern))
    assert paths
    for path in paths:
        assert load(path).model_dump(mode="json") == json.loads(path.read_bytes())


def test_finished_training_is_reused_and_reproduces_its_records():
    stored = epsbench.Results([load_record(path) for path in Path("workspace/records").iterdir()])
    output = run_json(*FINISHED_ARGUMENTS, "--attack", "fgsm,race")
    assert output["trainings"] == stored.trainings
    for cell in output["cells"]:
        assert cell["accuracy"] == stored.accuracy(cell["attack"])
    assert len(list(Path("workspace/records").iterdir())) == len(stored.records)


def test_unfinished_checkpoint_resumes():
    (training, _) = epsbench.run(out="unfinished", **UNFINISHED_OPTIONS).records
    losses = [epoch.loss for epoch in training.history]
    # The losses of an uninterrupted run of commit 278d05e. The first two are read from the checkpoint.
    assert losses[:2] == [1.9830748240152996, 0.9868078231811523]
    assert losses[2] == pytest.approx(0.6690748532613119, rel=1e-2)
    assert not list(Path("unfinished").rglob("checkpoint.pt"))


def test_unfinished_checkpoint_can_be_dropped():
    assert "Freed 0.5 MB" in invoke_cli("workspace", "--out", "unfinished", "--drop-checkpoints").stdout


@pytest.mark.parametrize("name", ["fixed", "retrained"])
def test_baselines_pass_without_update_and_replace_their_summaries(name):
    invoke_cli("check", f"baselines/{name}.json", "--summary", "check/check.md", "--junit", "check/check.xml")
    assert Path("check/check.md").read_text(encoding="utf-8").startswith(f"## {name}: all ")


def test_published_records_are_unchanged_and_their_rebuilt_reports_verify():
    before = read_tree("results")
    assert "0 records" in invoke_cli("publish", "--out", "workspace").stdout
    invoke_cli("report", "--verify")
    assert read_tree("results") == before


def test_published_reports_are_replaced_when_records_change():
    (old_figure,) = Path("reports/figures").glob("accuracy-against-eps-sweep-*.png")
    next(Path("results").glob("pgd-eps-sweep-*.json")).unlink()
    invoke_cli("report", "--results", "results")
    assert not old_figure.exists()
    assert "eps-sweep" not in Path("reports/leaderboard.md").read_text(encoding="utf-8")
    invoke_cli("report", "--verify")
