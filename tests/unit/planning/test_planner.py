"""Planning is a pure function of a `RunConfig`, and jobs carry all of their parameters."""

import dataclasses
import pickle
import shutil
from pathlib import Path

import pytest
from PIL import Image

from epsbench.api import build_run_config
from epsbench.planning.planner import build_attack_jobs, build_plan
from support import DIGITS_WEIGHTS, write_file


def list_titles(**options):
    plan = build_plan(build_run_config(options))
    return [job.title for job in plan.training_jobs], [evaluation.title for evaluation in plan.evaluations]


def test_run_config_is_immutable():
    config = build_run_config({"defense": "pgd"})
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seeds = (1,)


def test_plan_is_built_without_the_input_files():
    for label in range(10):
        Image.new("L", (8, 8), 20 * label).save(write_file(f"inputs/images/{label}/a.png", ""))
    shutil.copy(DIGITS_WEIGHTS, "inputs/weights.safetensors")
    config = build_run_config({"dataset": "inputs/images", "weights": "inputs/weights.safetensors", "attack": "fgsm"})
    shutil.rmtree("inputs")
    plan = build_plan(config)
    jobs = build_attack_jobs(plan, {model: model.origin for model in plan.models}, lambda key, with_examples: False)
    assert [job.title for job in jobs] == ["clean on inputs/weights", "fgsm on inputs/weights"]
    assert [len(job.image_range) for job in jobs] == [10, 10]
    assert not list(Path().iterdir())


def test_job_does_not_depend_on_the_other_defenses_of_its_run():
    alone, among_others = (build_plan(build_run_config({"defense": names})) for names in ("pgd", "fast,trades,pgd"))
    assert pickle.loads(pickle.dumps(alone.training_jobs[0])) == among_others.training_jobs[2]


def test_transfer_adds_a_natural_source_that_is_not_evaluated():
    trainings, evaluations = list_titles(defense="pgd", attack="transfer")
    assert trainings == ["train pgd", "train natural"]
    assert evaluations == ["clean on pgd", "transfer from natural on pgd", "transfer from pgd on pgd"]


def test_defense_that_ignores_the_threat_is_trained_once():
    trainings, evaluations = list_titles(defense="natural,fgsm", attack="clean", eps="0.1,0.2")
    assert trainings == ["train natural, L∞ 0.1", "train fgsm, L∞ 0.1", "train fgsm, L∞ 0.2"]
    assert len(evaluations) == 4
