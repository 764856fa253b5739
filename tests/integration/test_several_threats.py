"""Runs with several threats: one training, the union, and plugins that support only some norms."""

import pytest

import epsbench
from epsbench_defenses.baselines import Pgd
from support import CHECKPOINT_ARGS, get_usage_error, invoke_cli, make_linear_problem, run_quietly

THREATS = {"linf": 0.02, "l2": 0.13, "l1": 0.5}


def test_union_is_the_intersection_of_the_closed_forms():
    model, images, labels = make_linear_problem(3)
    results = epsbench.evaluate(model, images, labels, threat=[f"{norm}:{eps}" for norm, eps in THREATS.items()])
    expected = [set(model.compute_survivors(images, labels, *threat)) for threat in THREATS.items()]
    assert [set(row["survivors"]) for row in results.headlines] == expected
    assert results.unions[0]["survivors"] == sorted(set.intersection(*expected))
    assert 0 < results.accuracy() == len(set.intersection(*expected)) / 80


def test_one_training_serves_every_threat_and_e_at_improves_the_union():
    options = {"train_threat": "linf:0.05", "threat": "linf:0.05,l1:1.5", "set": {"defense.steps": 3}}
    results = run_quietly(defense="pgd,e-at", attack="cw", epochs=6, **options)
    assert len(results.trainings) == 2
    assert results.accuracy(model="e-at") > results.accuracy(model="pgd") + 0.03
    report = results.report.read_text(encoding="utf-8")
    assert "Union of threats" in report and "trained under L∞ 0.05" in report
    jobs = epsbench.plan(defense="pgd", attack="cw", epochs=6, eps=0.05, set=options["set"])
    assert all(job.done for job in jobs), "a run under the training threat alone reuses the same work"


def test_unsupported_norm_is_rejected_when_named_and_skipped_under_all():
    assert "--train-threat" in get_usage_error("run", "--defense", "ssds-p", "--norm", "l1")
    assert "only with cost=hard" in get_usage_error("run", "--defense", "armor-udr-pgd", "--norm", "l0")
    arguments = "run", *CHECKPOINT_ARGS, "--attack", "autoattack"
    assert "not norm=l0" in get_usage_error(*arguments, "--threat", "linf,l0")
    assert "replaces --norm" in get_usage_error(*arguments, "--threat", "l1", "--eps", 1)
    titles = [job.job for job in epsbench.plan(defense="all", attack="all", norm="l0")]
    assert {"train pgd", "sparse-rs on pgd", "race on pgd"} <= set(titles)
    assert not any(name in title for name in ("ssds", "autoattack", "e-at") for title in titles)


def test_users_subclass_does_not_inherit_the_sparse_norms():
    class Inheriting(Pgd):
        name = "inheriting"

    class Declaring(Pgd):
        name = "declaring"
        norms = ("l1",)

    assert epsbench.plan(defense=Declaring, norm="l1")
    with pytest.raises(epsbench.InputError, match="supports only linf and l2"):
        epsbench.plan(defense=Inheriting, norm="l1")


def test_new_evaluations_pass_the_gate_and_publish():
    arguments = [*CHECKPOINT_ARGS, "--n", 20, "--threat", "l2:0.2,l1:0.5,l0:1"]
    arguments += ["--attack", "pgd-5,sparse-rs,certify,pgd-targeted", "--set", "attack.queries=20"]
    arguments += ["--set", "certify.sample_count=100", "--set", "pgd-targeted.steps=3"]
    invoke_cli("check", "baseline.json", "--update", "--at-least", "certify[sample_count=100]=5%", *arguments)
    invoke_cli("check", "baseline.json")
    invoke_cli("run", *arguments)
    invoke_cli("publish")
    invoke_cli("report", "--verify")
