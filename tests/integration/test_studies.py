"""Study files expand into jobs, and their errors name the key."""

from pathlib import Path

import numpy as np
import pytest

import epsbench
from epsbench.config.study_files import list_built_in_studies
from support import (
    CHECKPOINT_ARGS,
    get_deterministic_results,
    get_usage_error,
    invoke_cli,
    run_json,
    write_file,
)

STUDY = """
    title = "Two grids"
    n = 40
    seeds = [0, 1]
    threats = [{ eps = 0.1 }, { norm = "l2", eps = "1/2" }]
    attacks = ["fgsm", { name = "pgd-5", n = 20, settings = { restarts = 2 } }]
    defenses = ["natural", { name = "fast", grid = { noise = [0, 1], recipe.lr = [0.05] } }]
    recipe = { epochs = 1, train_images = 300 }
"""


def test_study_expands_grids_and_reports_mean_and_standard_deviation():
    write_file("studies/my study.toml", STUDY)
    plan = run_json("--study", "studies/my study.toml", "--dry-run")
    assert (plan["remaining"], Path("runs").exists()) == (2 + 8 + 2 * 2 * 3 * 3, False)
    assert plan["passes"] == 300 * (2 + 8 * 2) + 12 * (40 + 40 + 20 * 10)
    results = epsbench.run(study="studies/my study.toml", progress=False)
    rows = results.frame().query("model == 'fast[noise=1,lr=0.05]' and attack == 'fgsm' and norm == 'l2'").accuracy
    assert f"{100 * rows.mean():.1f} ± {100 * rows.std():.1f}" in results.report.read_text(encoding="utf-8")
    assert len(results.trainings) == 10


def test_study_with_bom_and_crlf_gives_the_same_plan():
    clean = run_json("--study", write_file("a.toml", STUDY), "--dry-run")
    Path("b.toml").write_bytes(b"\xef\xbb\xbf" + Path("a.toml").read_bytes().replace(b"\n", b"\r\n"))
    assert run_json("--study", "b.toml", "--dry-run") == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds =", "seed =", "did you mean seeds"),
        ("n = 40", "n = -1", "n: Input should be greater"),
        ("grid =", "grids =", "defenses[1].grids: no such key"),
        ("noise", "nois", "did you mean noise"),
        ("epochs = 1", "epochs = 0", "recipe.epochs"),
        ("eps = 0.1", "eps = 8", "8/255"),
        ('"fgsm",', '"fgsm"', "line 6"),
        ("[0, 1], recipe.lr = [0.05]", f"{list(range(400))}, step_size = {list(range(1, 400))}", "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_study_error_names_the_invalid_key(old, new, message):
    assert message in get_usage_error("run", "--study", write_file("s.toml", STUDY.replace(old, new)))


def test_study_with_a_misspelled_dataset_suggests_the_name():
    study = write_file("deep/s.toml", 'dataset = "CIFAR-10"\ndefenses = "pgd"')
    assert "did you mean cifar10" in get_usage_error("run", "--study", study)


def test_study_paths_are_relative_to_its_file(digits):
    write_file(
        "deep/s.toml",
        'dataset = "d.npz"\nattacks = "clean"\nmodels = { arch = "small-cnn", weights = "w.safetensors" }',
    )
    np.savez("deep/d.npz", x_test=digits.images, y_test=digits.labels)
    Path("deep/w.safetensors").write_bytes(Path(CHECKPOINT_ARGS[-1].partition("=")[2]).read_bytes())
    expected = run_json(*CHECKPOINT_ARGS, "--attack", "clean")["cells"][0]["survivors"]
    assert get_deterministic_results(run_json("--study", "deep/s.toml"))[0]["w", "clean", None, 8 / 255, 0] == expected


@pytest.mark.parametrize("study", list_built_in_studies())
def test_study_that_is_built_in_runs_at_small_scale(study):
    np.savez(
        "d.npz",
        **{
            key: np.arange(8) % 2 if key[0] == "y" else np.random.default_rng(0).random((8, 3, 8, 8))
            for key in ("x_train", "y_train", "x_test", "y_test")
        },
    )
    np.savez("1m.npz", image=np.zeros((8, 8, 8, 3), np.uint8), label=np.zeros(8))
    output = run_json(
        "--study", study, "--dataset", "d.npz", "--arch", "small-cnn", "--epochs", 1, "--n", 1, "--attack", "fgsm"
    )
    assert output["complete"]
    assert invoke_cli("run", "--study", study, "--dataset", "d.npz", "--dry-run").stdout.count("autoattack on") == len(
        output["trainings"]
    )
