"""`--world-size 2` on a CPU, through gloo: it matches one process, and it survives failures."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import epsbench
from support import get_usage_error, run_quietly, write_file

NETWORK = """
from torch import nn

def build(num_classes):
    layers = nn.Conv2d(1, 6, 3, stride=2), nn.SiLU(), nn.Flatten(), nn.Linear(54, 16), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(16, num_classes))
"""
# Its loss couples the batch's examples, reads features, and needs a second derivative.
PLUGIN = """
import os, signal
from pathlib import Path
import torch, epsbench
from epsbench_defenses.ssds import SsdsObjective, SsdsP

class CoupledObjective(epsbench.Objective):
    def losses(self, net, batch, inputs):
        inputs = inputs.detach().requires_grad_()
        logits, features = net.run_with_features(inputs)
        losses = self.cross_entropy(logits, batch.labels)
        (gradient,) = torch.autograd.grad(losses.sum(), inputs, create_graph=True)
        return losses + gradient.square().sum(dim=(1, 2, 3)) + (features - features.mean(dim=0)).square().mean(dim=1)

class Coupled(epsbench.Defense):
    name = "coupled"
    def objective(self, setup):
        return CoupledObjective(setup)

class KilledObjective(SsdsObjective):
    def start_epoch(self, epoch):
        super().start_epoch(epoch)
        if torch.distributed.get_rank() == 1:
            with open(os.open("epochs.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT), "w") as file:
                file.write(str(epoch))
            if epoch == 1 and os.path.getsize("epochs.txt") == 2:
                os.kill(os.getpid(), signal.SIGKILL)

class Killed(SsdsP):
    name = "killed"
    def objective(self, setup):
        return KilledObjective(setup, self)
"""
# 131 images leave a last batch of 3, which two processes cannot split evenly.
STUDY = """
plugins = "plugin.py"
attacks = ["clean"]
recipe = { arch = "network.py:build", epochs = 2, train_images = 131, batch_size = 32, crop = 1, eps_warmup = 1 }
set = { defense.steps = 2 }
defenses = [
    { name = "pgd", settings = { awp = 0.02, weight_averaging = 0.9 }, recipe = { optimizer = "muon" } },
    { name = "ssds-p" },
    { name = "armor-trades", settings = { duals = "exact" } },
    { name = "udr-pgd", settings = { period = 2 }, recipe = { augmentation = "cutmix", extra_data = "pool.npz" } },
    { name = "coupled" },
]
"""


@pytest.fixture(autouse=True)
def user_files():
    write_file("network.py", NETWORK), write_file("plugin.py", PLUGIN), write_file("study.toml", STUDY)


def load_weights(results):
    models = {each["model"]: epsbench.load_model(Path("runs", each["weights"])) for each in results.trainings}
    return {name: torch.nn.utils.parameters_to_vector(model.parameters()) for name, model in models.items()}


def list_trainings(results):
    return [record for record in results.records if record.kind == "training"]


def test_two_processes_match_one():
    np.savez("pool.npz", image=np.random.default_rng(0).random((50, 8, 8)), label=np.arange(50) % 10)
    single, parallel = (run_quietly(study="study.toml", world_size=size) for size in (1, 2))
    assert not single.failures and not parallel.failures
    assert len(parallel.trainings) == 5 and parallel.trainings[0]["weights"] != single.trainings[0]["weights"]
    torch.testing.assert_close(load_weights(parallel), load_weights(single), atol=2e-5, rtol=0)
    for expected, actual in zip(list_trainings(single), list_trainings(parallel), strict=True):
        assert actual.history[-1].metrics == pytest.approx(expected.history[-1].metrics, rel=1e-4)
        assert actual.history[-1].snapshot.keys() == expected.history[-1].snapshot.keys()
        assert actual.cost.forward_passes == expected.cost.forward_passes


def test_killed_rank_fails_the_job_and_the_next_run_resumes_to_the_same_weights():
    options = {"plugin": "plugin.py", "attack": "clean", "epochs": 3, "world_size": 2, "tensorboard": True}
    options["set"] = {"recipe.train_images": 200, "recipe.validation": 8}
    assert list(run_quietly(defense="killed", **options).failures) == ["train killed"]
    # The second run uses the tasks of submitit, as Slurm does.
    results = run_quietly(defense="killed", **options, executor="submitit")
    assert not results.failures
    assert Path("epochs.txt").read_text() == "0112"
    (resumed,), (uninterrupted,) = results.trainings, run_quietly(defense="ssds-p", **options).trainings
    assert resumed["weights_sha256"] == uninterrupted["weights_sha256"]
    (log_directory,) = Path("runs/tensorboard").glob("killed-*")
    events = EventAccumulator(str(log_directory)).Reload().Scalars("train/loss")
    expected_losses = [epoch.loss for epoch in list_trainings(results)[0].history]
    assert {event.step: event.value for event in events} == pytest.approx(dict(enumerate(expected_losses, 1)))


def test_impossible_groups_are_rejected():
    assert "at least 2 images" in get_usage_error("run", "--defense", "pgd", "--world-size", 40)
    arguments = "--executor", "slurm", "--slurm", "nodes=2"
    assert "multiple of --slurm nodes=2" in get_usage_error("run", "--defense", "pgd", "--world-size", 3, *arguments)
    with pytest.raises(epsbench.InputError, match="on_epoch"):
        epsbench.run(defense="pgd", world_size=2, on_epoch=print)
