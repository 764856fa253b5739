"""Tests that `bench check` passes on unchanged results and fails on every kind of change."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file, save_file

from epsbench import Objective
from epsbench.checking.baseline import Baseline
from epsbench.checking.gate import check
from epsbench.core.registry import Plugins
from epsbench_attacks import gradient
from epsbench_attacks.race.attack import Race
from epsbench_defenses.minimax import Minimax
from support import DIGITS_WEIGHTS, ROOT, get_usage_error, invoke_cli, run_json, write_file

MODEL_ARGS = ["--arch", "small-cnn", "--weights", "w.safetensors", "--n", 120, "--eps", 0.15]


@pytest.fixture(autouse=True)
def weights_file(temporary_cwd):
    shutil.copy(DIGITS_WEIGHTS, "w.safetensors")


@pytest.fixture
def baseline():
    invoke_cli("check", "ci/baseline.json", "--update", *MODEL_ARGS, "--attack", "pgd-10,race")
    return Path("ci/baseline.json")


def get_failed_checks(*arguments):
    output = json.loads(invoke_cli("check", *arguments, "--json", status=1).stdout)
    suite = ElementTree.parse("runs/check.xml").find("testsuite")
    failed = {row["name"].rpartition(": ")[2]: row["detail"] for row in output["checks"] if not row["passed"]}
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure")) >= len(failed)
    assert "FAIL" in Path("runs/check.md").read_text(encoding="utf-8")
    return failed


def edit_json(path, apply_change):
    fields = json.loads(path.read_text())
    apply_change(fields)
    path.write_text(json.dumps(fields))


def test_unchanged_model_passes_from_any_directory(baseline, monkeypatch):
    assert "../w.safetensors" in baseline.read_text()
    monkeypatch.chdir("ci")
    assert "all 3 checks passed" in invoke_cli("check", baseline.name).stdout


def test_weakened_attack_fails_despite_cached_results(baseline, monkeypatch):
    run_json(*MODEL_ARGS, "--attack", "pgd-10,race")
    monkeypatch.setattr(gradient, "get_default_step_size", lambda steps: 0.05)
    failed = get_failed_checks(baseline)
    assert list(failed) == ["pgd-10"]
    assert "the attack got weaker; now correct: images " in failed["pgd-10"]


def test_perturbed_checkpoint_fails_until_update(baseline):
    before = set(run_json(*MODEL_ARGS)["cells"][1]["survivors"])
    torch.manual_seed(0)
    weights = load_file(DIGITS_WEIGHTS)
    weights["network.0.weight"] += 0.08 * torch.randn_like(weights["network.0.weight"])
    save_file(weights, "w.safetensors")
    lost = sorted(before - set(run_json(*MODEL_ARGS)["cells"][1]["survivors"]))
    reason = get_failed_checks(baseline)["race"]
    assert reason.startswith("the weights changed")
    assert f"now misclassified: images {lost[0]}, {lost[1]}" in reason
    invoke_cli("check", baseline, "--update")
    invoke_cli("check", baseline)


def test_changed_protocol_or_missing_evaluation_fails(baseline):
    assert all("protocol changed" in detail for detail in get_failed_checks(baseline, "--n", 100).values())
    assert get_failed_checks(baseline, "--attack", "race") == {"pgd-10": "the evaluation is missing"}
    assert get_failed_checks(baseline, "--set", "race.targets=2")["race"] == "the evaluation is missing"


def test_one_changed_image_passes_only_on_other_hardware(baseline):
    edit_json(baseline, lambda fields: fields["cells"]["w, L∞ 0.15: race"]["survivors"].pop())
    assert list(get_failed_checks(baseline)) == ["race"]
    edit_json(baseline, lambda fields: fields.update(machine="another"))
    assert "within the tolerance for other hardware" in invoke_cli("check", baseline).stdout


def test_baseline_of_comparable_earlier_attack_version_is_compared_within_tolerance(baseline, monkeypatch):
    version = Race.version
    monkeypatch.setattr(Race, "version", version + 1)
    assert "protocol changed" in get_failed_checks(baseline)["race"]
    monkeypatch.setattr(Race, "comparable_versions", (version,))
    edit_json(baseline, lambda fields: fields["cells"]["w, L∞ 0.15: race"]["survivors"].pop())
    assert "an earlier version of the attack" in invoke_cli("check", baseline).stdout
    edit_json(baseline, lambda fields: fields["cells"]["w, L∞ 0.15: race"].update(survivors=[0]))
    assert "the attack got weaker" in get_failed_checks(baseline)["race"]


def test_broken_defense_exceeds_seed_tolerance(monkeypatch):
    recipe = ["--defense", "fgsm", "--attack", "pgd-10", "--epochs", 4]
    assert "at least three" in get_usage_error("check", "b.json", "--update", *recipe, "--seed", 0)
    invoke_cli("check", "b.json", "--update", *recipe, "--seed", "0,1,2")
    invoke_cli("check", "b.json")
    monkeypatch.setattr(Minimax, "perturb", Objective.perturb)
    assert "allowed" in get_failed_checks("b.json")["pgd-10"]


def test_minimum_accuracy_is_parsed_and_enforced():
    accuracy = run_json(*MODEL_ARGS)["cells"][1]["accuracy"]
    invoke_cli("check", *MODEL_ARGS, "--at-least", f"race={accuracy}", "--at-least", "clean = 90%")
    assert list(get_failed_checks(*MODEL_ARGS, "--at-least", f"worst={100 * accuracy + 0.1:.2f}%").values()) == [
        "below the minimum accuracy"
    ]
    assert "ATTACK=48%" in get_usage_error("check", *MODEL_ARGS, "--at-least", "race=48")
    assert "did you mean race" in get_usage_error("check", *MODEL_ARGS, "--attack", "race", "--at-least", "rac=48%")


def test_unreliable_evaluation_fails_minimum_and_is_not_stored():
    model = f"""
        import torch
        from safetensors.torch import load_file
        from epsbench.models.architectures import build_model
        def build_masked_model():
            model = build_model("small-cnn", (1, 8, 8), 10)
            model.load_state_dict(load_file({str(DIGITS_WEIGHTS)!r}))
            model.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 255).to(torch.uint8) / 255)
            return model
    """
    arguments = ["--model", f"{write_file('net.py', model)}:build_masked_model", "--n", 30, "--attack", "pgd-5"]
    assert list(get_failed_checks(*arguments, "--at-least", "pgd-5=1%").values()) == ["unreliable: gradients vanish"]
    get_failed_checks("b.json", "--update", *arguments)
    assert not Path("b.json").exists()


def test_missing_or_truncated_baseline_is_usage_error(baseline):
    assert "cannot read other.json" in get_usage_error("check", "other.json")
    baseline.write_text(baseline.read_text()[:200])
    assert "truncated" in get_usage_error("check", baseline)


def test_repository_baselines_cover_every_built_in_plugin():
    paths = sorted((ROOT / "results" / "baselines").glob("*.json"))
    if not paths:
        pytest.skip("results/ is not part of this copy")
    entries = [entry for path in paths for entry in Baseline.load(path).cells.values()]
    attacks = {re.sub(r"(?<=^pgd)-\d+|\[.*", "", entry.attack) for entry in entries}
    assert attacks >= set(Plugins().attacks.list_names()) - {"corruptions"}  # It needs a corruption data set.
    assert {entry.model for entry in entries} >= set(Plugins().defenses.list_names())


def test_update_with_new_weights_keeps_minimums_and_request(robust_model):
    for name in ("old", "new"):
        torch.save(robust_model.network.state_dict(), f"{name}.pt")
    options = {"arch": "small-cnn", "mean": 0.305, "std": 0.376, "eps": 0.15, "n": 30, "attack": "pgd-5"}
    check("b.json", update=True, at_least=["pgd-5=40%"], weights="old.pt", **options)
    before = Path("b.json").read_text()
    assert all(result.passed for result in check("b.json", update=True, weights="new.pt"))
    assert Path("b.json").read_text() == before.replace("old.pt", "new.pt")
    torch.save(
        {name: tensor.flip(0) if name == "13.weight" else tensor for name, tensor in torch.load("new.pt").items()},
        "bad.pt",
    )
    assert not all(result.passed for result in check("b.json", update=True, weights="bad.pt"))
    assert "bad" not in json.loads(Path("b.json").read_text())["request"]["models"][0]["weights"]


def test_update_with_another_defense_keeps_minimums_and_settings():
    options = {"epochs": 1, "n": 20, "eps": 0.05, "attack": "clean", "seed": "0,1,2"}
    check("b.json", update=True, at_least=["clean=30%"], defense="pgd", set={"pgd.steps": 1}, **options)
    check("b.json", update=True, defense="natural")
    stored = json.loads(Path("b.json").read_text())
    assert (stored["floors"], list(stored["cells"])) == ({"clean": 0.3}, ["natural, L∞ 0.05: clean"])
    assert (stored["request"]["n"], stored["request"]["set"]) == (20, {"recipe.epochs": 1})
