"""Closed-form references and helpers that several test files share."""

import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn

import epsbench
from epsbench.cli import main
from epsbench.data.builtin import BuiltinDataset

ROOT = Path(__file__).parents[1]
DIGITS_WEIGHTS = ROOT / "tests" / "assets" / "digits-pgd.safetensors"
CHECKPOINT_ARGS = ["--arch", "small-cnn", "--weights", f"given={DIGITS_WEIGHTS}"]
SMALL_RUN_ARGS = ["--epochs", "2", "--n", "60"]


class Linear(nn.Module):
    """A linear classifier, whose robust accuracy has a closed form."""

    def __init__(self, shape, classes, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(classes, torch.Size(shape).numel(), generator=generator))

    def forward(self, images):
        return (images.flatten(1) - 0.5) @ self.weight.T

    @torch.no_grad()
    def compute_worst_margins(self, images, labels, norm, eps):
        """Return each image's smallest margin in the ball. In L2 it is exact only if the ball lies in [0, 1]."""
        x, weight = images.flatten(1).double(), self.weight.double()
        slopes = weight[labels, None] - weight
        margins = (slopes * (x[:, None] - 0.5)).sum(dim=2)
        room = torch.where(slopes > 0, x[:, None], 1 - x[:, None])
        if norm == "l2":
            margins -= eps * slopes.norm(dim=2)
        elif norm == "l0":
            gains = (slopes.abs() * room).view(*slopes.shape[:2], images.shape[1], -1).sum(dim=2)
            margins -= gains.topk(int(eps)).values.sum(dim=2)
        elif norm == "l1":  # By duality, the gain is the minimum over λ ≥ 0 of λ eps + Σ room × (|slope| − λ)₊.
            prices = F.pad(slopes.abs(), (0, 1))
            surplus = (room[:, :, None] * (slopes.abs()[:, :, None] - prices[..., None]).relu()).sum(dim=3)
            margins -= (prices * eps + surplus).amin(dim=2)
        else:
            margins -= (slopes.abs() * room.clamp_max(eps)).sum(dim=2)
        return margins.scatter(1, labels[:, None], torch.inf).amin(dim=1)

    def compute_survivors(self, images, labels, norm, eps):
        return (self.compute_worst_margins(images, labels, norm, eps) > 0).nonzero()[:, 0].tolist()


def make_linear_problem(classes=10, n=80, shape=(3, 4, 5), seed=0, interior=True):
    """Return a linear model, images, and its predictions as labels, of which every tenth is changed."""
    model = Linear(shape, classes, seed)
    images = torch.rand(n, *shape, generator=torch.Generator().manual_seed(seed + 1))
    images = 0.25 + images / 2 if interior else images.round() * 0.9 + 0.1 * (images > 0.75)
    labels = model(images).argmax(dim=1)
    labels[9::10] = (labels[9::10] + 1) % classes
    return model, images, labels


class WrappedModel(nn.Module):
    """Computes `after(model(before(images)))`."""

    def __init__(self, model, before=None, after=None):
        super().__init__()
        self.model, self.before, self.after = model, before or nn.Identity(), after or nn.Identity()

    def forward(self, images):
        return self.after(self.model(self.before(images)))


def evaluate_attacks(model, images, labels, attack, eps, **options):
    return epsbench.evaluate(model, images, labels, attack=attack, eps=eps, **options).cells


def evaluate_attack(model, images, labels, attack, eps, **options):
    (cell,) = (c for c in evaluate_attacks(model, images, labels, attack, eps, **options) if c["attack"] != "clean")
    return cell


def invoke_cli(*arguments, status=0):
    """Run `bench` in this process, and assert its exit `status`."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json(*arguments, status=0):
    return json.loads(invoke_cli("run", "--json", *arguments, status=status).stdout)


def get_usage_error(*arguments):
    return invoke_cli(*arguments, status=2).stderr


def get_deterministic_results(output):
    """Return the per-image results and weight digests of `output`, which must not depend on how the run executed."""
    cells = {(c["model"], c["attack"], c.get("source"), c["eps"], c["seed"]): c["survivors"] for c in output["cells"]}
    return cells, {(each["model"], each["seed"]): each["weights_sha256"] for each in output["trainings"]}


def start_process(*arguments, **options):
    """Start `bench` in a new process."""
    command = [sys.executable, "-m", "epsbench", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for_exit(process, status=0):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return json.loads(output) if output.startswith("{") else errors


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def write_file(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def make_linear_classifier(class_count=4, image_count=48, seed=0):
    """Return a linear classifier of 3×8×8 images, 8-bit images scaled to [0, 1], and its predictions as labels."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, class_count)).eval().requires_grad_(False)
    model[1].weight.copy_(torch.randn(class_count, 192, generator=generator) / 20)
    model[1].bias.copy_(-model[1].weight.sum(dim=1) / 2)
    images = torch.randint(60, 196, (image_count, 3, 8, 8), generator=generator) / 255
    return model, images, model(images).argmax(dim=1)


def compute_linear_survivors(model, images, labels, eps):
    """Return the indices that are robust in L∞, in closed form, for a model of `make_linear_classifier`."""
    weight, logits = model[1].weight, model(images)
    margins = logits.gather(1, labels[:, None]) - logits - eps * (weight[labels, None] - weight).abs().sum(dim=2)
    return (margins.scatter(1, labels[:, None], torch.inf).amin(dim=1) > 0).nonzero()[:, 0].tolist()


def read_tree(directory):
    """Return the content of every file under `directory` by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def run_quietly(**options):
    return epsbench.run(progress=False, **options)


def train_on_digits(model, step_count, learning_rate=0.02):
    """Train `model` with SGD on batches of 64 digits, and return it in eval mode."""
    data = BuiltinDataset("digits", Path()).train.load_batch()
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, 0.9)
    for rows in torch.randint(len(data), (step_count, 64), generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data.images[rows]), data.labels[rows]).backward()
        optimizer.step()
    return model.eval()
