"""Builds records with chosen results, for the tests of analysis and reporting."""

from pathlib import Path

from epsbench import Results, Threat
from epsbench.analysis.rankings import compute_rankings
from epsbench.core.records import (
    Cost,
    DataInfo,
    Epoch,
    Evaluation,
    Machine,
    ModelInfo,
    Outcome,
    PluginInfo,
    Training,
    get_file_name,
)

IMAGE_COUNT = 200
DATA = DataInfo(name="synthetic", sha256="0", n=IMAGE_COUNT, classes=10)
MACHINE = Machine(device="none", threads=1, versions={"epsbench": "0"})


def make_model_info(name):
    return ModelInfo(name=name, family=name, fingerprint=name, weights_sha256="0", scale="given models")


def make_evaluation(name, label, robust, role="white-box", eps="8/255", source=None, n=IMAGE_COUNT, **outcome):
    """Return an evaluation of `n` images. `robust` is the robust indices, or a count k that stands for range(k)."""
    robust_indices = range(robust) if isinstance(robust, int) else robust
    labels = None
    if label == "clean":
        role, labels = "clean", [index * 10 // IMAGE_COUNT for index in range(n)]
    return Evaluation(
        model=make_model_info(name),
        source=make_model_info(source) if source else None,
        attack=PluginInfo(name=label, version=1, settings={}),
        label=label,
        role="transfer" if source else role,
        threat=Threat(eps=eps),
        radii=[eps],
        seed=0,
        data=DATA,
        outcome=Outcome(
            withstood=[int(index in robust_indices) for index in range(n)], labels=labels, cost=Cost(), **outcome
        ),
        machine=MACHINE,
        command="",
        created="",
    )


def make_model_records(name, robust, **options):
    """Return a clean evaluation with 180 correct images, and a `race` evaluation with `robust`."""
    clean = make_evaluation(name, "clean", 180, eps=options.get("eps", "8/255"))
    return [clean, make_evaluation(name, "race", robust, **options)]


def make_trained_cifar_records(name, robust_by_label, arch="small-cnn", epochs=1):
    """Return the training of a CIFAR-10 model, and an evaluation for each item of `robust_by_label`."""
    shared = {
        "model": make_model_info(name).model_copy(update={"training": name}),
        "data": DATA.model_copy(update={"name": "cifar10"}),
    }
    training = Training(
        defense=PluginInfo(name=name, version=1, settings={"steps": 3}),
        recipe={"arch": arch, "epochs": epochs},
        threat=None,
        seed=0,
        history=[Epoch(cost=Cost(seconds=1), loss=1)],
        kept_epoch=1,
        flags=[],
        machine=MACHINE,
        created="",
        **shared,
    )
    evaluations = (make_evaluation(name, label, robust) for label, robust in robust_by_label.items())
    return [training, *(evaluation.model_copy(update=shared) for evaluation in evaluations)]


def save_records(records, directory):
    for record in records:
        record.save(Path(directory, get_file_name(record)))


def list_ranks(records):
    rankings = compute_rankings(Results(records).benchmarks)
    return [[(rank, model.name) for rank, model in ranking.rows] for ranking in rankings]
