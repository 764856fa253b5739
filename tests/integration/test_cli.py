"""The `bench` command: its options, its errors and its reuse of finished work."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from epsbench.execution import executors
from support import (
    CHECKPOINT_ARGS,
    SMALL_RUN_ARGS,
    get_usage_error,
    invoke_cli,
    run_json,
    start_process,
    wait_for_exit,
    write_file,
)

WHITE_BOX_LABELS = ["fgsm", "pgd-20", "pgd-200", "cw", "ssds-p", "race", "autoattack"]
SHORT_AUTOATTACK_ARGS = ["--set", "autoattack.iterations=3", "--set", "autoattack.queries=5"]


def test_main_job_reports_every_attack_and_a_repeat_runs_no_job(monkeypatch):
    arguments = ["--defense", "ssds-p", "--attack", "all", *SMALL_RUN_ARGS, *SHORT_AUTOATTACK_ARGS]
    first = run_json(*arguments)
    attacks = {cell["attack"].partition("[")[0] for cell in first["cells"]}
    assert attacks == {"clean", "transfer", "eps-sweep", *WHITE_BOX_LABELS}
    assert {cell["source"] for cell in first["cells"] if "source" in cell} == {"natural", "ssds-p"}
    direct = [set(cell["survivors"]) for cell in first["cells"] if cell["eps"] == 0.1]
    assert first["headlines"][0]["survivors"] == sorted(set.intersection(*direct))
    monkeypatch.setattr(executors, "run_job", lambda *arguments: pytest.fail("finished work was repeated"))
    assert run_json(*arguments) == first
    assert run_json(*arguments, "--dry-run")["remaining"] == 0
    text, report = invoke_cli("run", *arguments).stdout, Path("runs/report.md").read_text(encoding="utf-8")
    assert "--dataset cifar10" in text
    for section in ("Accuracy", "Transfer", "Accuracy against ε", "Training time"):
        assert f"### {section}" in report
    for section in ("Attack time", "Training loss"):
        assert f"### {section}" in Path("runs/report-diagnostics.md").read_text(encoding="utf-8")
    assert all((Path("runs") / link.partition(")")[0]).is_file() for link in report.split("](")[1:])
    command = shlex.split(report.split("```")[1])
    assert run_json(*command[2:]) == first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--defense ssdsp", "did you mean ssds-p"),
        ("--defense pgd --attack autoatack", "did you mean autoattack"),
        ("--defense pgd --attack pgd-0", "pgd-0.steps"),
        ("--defense pgd --set pgd.step=3", "did you mean steps"),
        ("--defense pgd --set pgd.steps=many", "pgd.steps"),
        ("--defense pgd --set pgd.step_size=nan", "pgd.step_size"),
        ("--defense pgd --set trades.beta=1", "trades.beta does not start with the name of anything in this run"),
        ("--defense pgd --set steps", "NAME.SETTING=VALUE"),
        ("--defense pgd --set recipe.crop=8", "recipe.crop"),
        ("--defense armor-udr-pgd --set defense.step_size=0.1 --set defense.transport_steps=1", "covers only 0.1"),
        ("--defense pgd --eps 8", "did you mean 8/255?"),
        ("--defense pgd --eps -0.1", "negative"),
        ("--defense pgd --eps 1/0", "not a number"),
        ("--defense pgd --attack eps-sweep --set eps-sweep.eps=2,4", "did you mean 4/255?"),
        ("--defense pgd --norm l3", "'linf', 'l2', 'l1' or 'l0'"),
        ("--defense pgd --n 0", "n: "),
        ("--defense pgd --arch resnet", "did you mean resnet"),
        ("--defense pgd --dataset cifar", "did you mean cifar10"),
        ("--defense pgd --dataset nowhere.npz", "no such file"),
        ("--defense pgd --device cuda:9", "no such device"),
        ("--defense pgd --device tpu", "no such device"),
        ("--defense pgd --backend fast", "'auto', 'reference', 'folded'"),
        ("--defense pgd --device cpu --backend cuda-graphs", "needs a CUDA device"),
        ("--defense pgd --time-limit soon", "time_limit"),
        ("--defense pgd --plugin nowhere.py", "no such file"),
        ("--defense pgd --weights-key ema", "needs a file as initial_weights"),
        ("--defense pgd --attack replay", "replay.file"),
        ("--study nowhere", "unknown study"),
        ("--model weights.pt", "goes to --weights"),
        ("--model nowhere.nets:build", "No module named 'nowhere'"),
        ("--attack race", "nothing to evaluate"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(arguments, message):
    assert message in get_usage_error("run", *arguments.split())
    assert not Path("runs").exists()


def test_help_and_reports_do_not_load_torch():
    run_json(*CHECKPOINT_ARGS, "--n", 10)
    script = "import sys; from epsbench.cli import main\n"
    for command in (["--help"], ["run", "--help"], ["doctor", "--help"], ["report"], ["publish"], ["workspace"]):
        script += f"main({command}, standalone_mode=False)\n"
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules"], check=True)


def test_list_shows_every_kind_and_parametric_names():
    listed = json.loads(invoke_cli("list", "--json").stdout)
    assert list(listed) == ["defenses", "attacks", "architectures", "datasets", "studies"]
    assert listed["defenses"]["armor-trades"]["settings"]["beta"] == {
        "default": 19,
        "about": "Weight of the divergence.",
    }
    assert "Steps of the inner search" in invoke_cli("list", "pgd").stdout
    assert "wrn-28-10" in invoke_cli("list").stdout
    assert "steps=7" in invoke_cli("list", "pgd-7").stdout
    assert "depth 16" in invoke_cli("list", "wrn-16-4").stdout


def test_workspace_lists_each_seed():
    run_json(*CHECKPOINT_ARGS, "--attack", "clean", "--n", 5, "--seed", "3,4")
    rows = [line.split()[:2] for line in invoke_cli("workspace").stdout.splitlines()]
    assert all(row in rows for row in (["model", "seed"], ["given", "3"], ["given", "4"]))


def test_set_prefers_the_defense_over_an_attack_of_the_same_name():
    settings = ["--set", "ssds-p.c1=0.5", "--set", "ssds-p.steps=3", "--set", "attack.ssds-p.alpha0=1/2"]
    output = run_json("--defense", "ssds-p", "--attack", "ssds-p", *SMALL_RUN_ARGS, *settings)
    assert (output["trainings"][0]["settings"]["c1"], output["trainings"][0]["settings"]["alpha0"]) == (0.5, 2)
    assert output["cells"][1]["attack"] == "ssds-p[alpha0=0.5,steps=3]"


def test_cache_keys_depend_on_resolved_settings_only():
    run_json("--defense", "natural", *SMALL_RUN_ARGS)
    same = ["--defense", "natural", "--set", "recipe.epochs=2", "--set", "recipe.lr=0.05", "--eps", "1/10", "--n", 60]
    assert run_json(*same, "--dry-run")["remaining"] == 0
    remaining = {
        change: [job["job"] for job in run_json(*same, *change.split(), "--dry-run")["jobs"] if not job["done"]]
        for change in ("--seed 1", "--set recipe.momentum=0.8", "--set race.targets=2")
    }
    assert remaining.pop("--set race.targets=2") == ["race[targets=2] on natural"]
    assert all(jobs == ["train natural", "clean on natural", "race on natural"] for jobs in remaining.values())


def test_changed_weights_data_eps_or_code_never_reuse_a_result(digits):
    def run_in_new_process():
        arguments = ["--model", "net.py:build", "--dataset", "d.npz", "--plugin", "mine.py", "--attack", "mine", *eps]
        return wait_for_exit(start_process("run", "--json", *arguments))["cells"][1]["survivors"]

    model_source = """
        import torch
        def build():
            model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
            model.load_state_dict(torch.load("w.pt"))
            return model
    """
    plugin = """
        from epsbench import Attack
        from my_helper import FRACTION
        class Mine(Attack):
            name = "mine"
            def propose(self, model, batch, threat):
                return threat.project(batch.images.lerp(1 - batch.images, FRACTION), batch.images)
    """
    means = torch.stack([digits.images[digits.labels == k].mean(dim=0).flatten() for k in range(10)])
    torch.save({"1.weight": means, "1.bias": -means.square().sum(dim=1) / 2}, "w.pt")
    np.savez("d.npz", x_test=digits.images, y_test=digits.labels)
    write_file("net.py", model_source), write_file("mine.py", plugin), write_file("my_helper.py", "FRACTION = 0.1")
    eps = ["--eps", 0.3]
    survivor_lists = [run_in_new_process()]
    write_file("my_helper.py", "FRACTION = 0.85")
    survivor_lists.append(run_in_new_process())
    eps = ["--eps", 0.2]
    survivor_lists.append(run_in_new_process())
    np.savez("d.npz", x_test=digits.images.flip(0), y_test=digits.labels.flip(0))
    survivor_lists.append(run_in_new_process())
    torch.save({"1.weight": means, "1.bias": torch.zeros(10)}, "w.pt")
    survivor_lists.append(run_in_new_process())
    assert len(set(map(tuple, survivor_lists))) == 5


def test_installed_package_registers_a_defense_by_entry_point(monkeypatch):
    write_file("site/mine.py", "from epsbench_defenses.baselines import Natural\nclass Mine(Natural): name = 'mine'")
    write_file("site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1")
    write_file("site/mine-1.dist-info/entry_points.txt", "[epsbench.defenses]\nmine = mine:Mine")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    assert "mine" in wait_for_exit(start_process("list", "--json"))["defenses"]


def test_duplicate_plugin_name_is_rejected():
    write_file("mine.py", "from epsbench_defenses.baselines import Natural\nclass Mine(Natural): name = 'pgd'")
    assert "'pgd' is registered twice" in get_usage_error("run", "--defense", "pgd", "--plugin", "mine.py")
