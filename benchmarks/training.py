"""Measures training speed and memory, and compares them with a plain PyTorch loop."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from common import BenchmarkRunner
from epsbench import Threat
from epsbench.core.recipe import AUGMENTATION_NAMES, OPTIMIZER_NAMES, Recipe
from epsbench.core.registry import Plugins
from epsbench.data.builtin import BuiltinDataset
from epsbench.data.split import Split, TensorImages
from epsbench.models.architectures import build_model
from epsbench.training.loop import Trainer

EPS = 8 / 255
ROUND_COUNT = 5
type EpochTimer = Callable[[], float]
"""Trains for one epoch and returns its seconds."""


@cache
def load_train_split(runner: BenchmarkRunner) -> Split:
    """Return CIFAR-10's training set, or a few random images of its shape for a smoke test."""
    if runner.is_tiny:
        pixels = torch.randint(256, (16, 3, 32, 32), dtype=torch.uint8)
        return Split.from_images(TensorImages(pixels), torch.arange(len(pixels)) % 10)
    return BuiltinDataset("cifar10", runner.data_directory).train


def make_epsbench_timer(
    runner: BenchmarkRunner,
    defense_name: str,
    arch: str,
    image_count: int,
    batch_size: int = 128,
    recipe_settings: dict[str, Any] | None = None,
    **settings: Any,
) -> EpochTimer:
    recipe = Recipe(
        arch=arch, epochs=ROUND_COUNT + 1, batch_size=batch_size, lr=0.01, validation=0, train_images=image_count
    ).apply_settings(recipe_settings or {})
    defense = Plugins().defenses[defense_name].parse(settings)
    data = load_train_split(runner)
    trainer = Trainer(defense, recipe, data, 10, Threat.parse({"eps": EPS}), 0, runner.device)
    return lambda: trainer.train_epoch(0).cost.seconds


class PilImageDataset(Dataset):
    """Loads and augments one PIL image at a time, as torchvision's CIFAR10 does."""

    def __init__(self, data: Split) -> None:
        self.pixels = data.images.read_pixels(data.indices).permute(0, 2, 3, 1).contiguous().numpy()
        self.labels = data.labels
        self.transform = transforms.Compose(
            [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def make_plain_pgd_timer(runner: BenchmarkRunner, arch: str, image_count: int) -> EpochTimer:
    """Return a timer of PGD-10 training as papers' scripts implement it: eager, in float32, with a DataLoader."""
    is_cuda = runner.device.type == "cuda"
    model = build_model(arch, (3, 32, 32), 10).to(runner.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4)
    dataset = PilImageDataset(load_train_split(runner).get_range(0, image_count))
    loader = DataLoader(
        dataset, 128, shuffle=True, num_workers=4 if is_cuda else 0, pin_memory=is_cuda, persistent_workers=is_cuda
    )

    def train_epoch() -> None:
        for images, labels in loader:
            images, labels = images.to(runner.device), labels.to(runner.device)
            adversarial_images = _run_pgd(model.eval(), images, labels)
            optimizer.zero_grad()
            F.cross_entropy(model.train()(adversarial_images), labels).backward()
            optimizer.step()

    return lambda: runner.time_call(train_epoch)[1]


def _run_pgd(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    perturbed = (images + torch.empty_like(images).uniform_(-EPS, EPS)).clamp(0, 1)
    for _ in range(10):
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(perturbed.requires_grad_()), labels), perturbed)
        perturbed = (images + (perturbed.detach() + EPS / 4 * gradient.sign() - images).clamp(-EPS, EPS)).clamp(0, 1)
    return perturbed


def time_interleaved(timers: dict[str, EpochTimer], round_count: int = ROUND_COUNT) -> dict[str, float]:
    """Return each timer's median seconds over `round_count` interleaved rounds, after one warm-up round."""
    rounds = [{name: time_epoch() for name, time_epoch in timers.items()} for _ in range(round_count + 1)][1:]
    return {name: median(seconds[name] for seconds in rounds) for name in timers}


def measure_pgd_speedup(runner: BenchmarkRunner) -> None:
    is_cuda = runner.device.type == "cuda"
    configurations = [("resnet18", 6400, 3)] if is_cuda else [("small-cnn", 1280, 5), ("resnet18", 128, 1)]
    for arch, image_count, round_count in [("small-cnn", 16, 1)] if runner.is_tiny else configurations:
        timers = {
            "plain": make_plain_pgd_timer(runner, arch, image_count),
            "epsbench": make_epsbench_timer(runner, "pgd", arch, image_count),
        }
        seconds = time_interleaved(timers, round_count)
        runner.record_metric(
            f"PGD-10 training's speedup over a plain loop, {arch}",
            seconds["plain"] / seconds["epsbench"],
            minimum=4 if is_cuda else 1.3,
            image_count=image_count,
            **seconds,
        )


def measure_ssds_epoch(runner: BenchmarkRunner) -> None:
    scale = 20 if runner.device.type == "cuda" else 1
    for arch, image_count in ("small-cnn", min(50_000, 6400 * scale)), ("resnet18", 256 * scale):
        timers = {name: make_epsbench_timer(runner, name, arch, image_count) for name in ("natural", "ssds-p")}
        seconds = time_interleaved(timers)
        ratio = seconds["ssds-p"] / seconds["natural"]
        runner.record_metric(f"SSDS-p epoch time relative to natural, {arch}", ratio, maximum=1.2, **seconds)


def measure_all_defenses(runner: BenchmarkRunner) -> None:
    make_timer = partial(make_epsbench_timer, runner, arch="small-cnn", image_count=768)
    timers = {name: make_timer(name) for name in Plugins().defenses.list_names()}
    timers["armor-trades, exact"] = make_timer("armor-trades", duals="exact")
    seconds = time_interleaved(timers)
    for name in seconds:
        runner.record_metric(f"{name} epoch time relative to natural", seconds[name] / seconds["natural"])
    for name in seconds:
        if name.startswith(("udr", "armor")):
            base_name = name.partition(",")[0].rpartition("-")[2]
            ratio = seconds[name] / seconds[base_name]
            runner.record_metric(f"{name} epoch time relative to {base_name}", ratio, maximum=1.1)


def write_pool(path: Path, image_count: int) -> Path:
    """Write an .npz of random images with CIFAR-10's shape, in the layout of the published synthetic sets."""
    generator = np.random.default_rng(0)
    images = generator.integers(0, 256, (image_count, 32, 32, 3), dtype=np.uint8)
    np.savez(path, image=images, label=generator.integers(0, 10, image_count))
    return path


def measure_recipe_overheads(runner: BenchmarkRunner) -> None:
    with tempfile.TemporaryDirectory() as directory:
        variants: dict[str, dict[str, Any]] = {name: {"optimizer": name} for name in OPTIMIZER_NAMES}
        variants |= {name: {"augmentation": name} for name in AUGMENTATION_NAMES}
        variants["extra data"] = {"extra_data": write_pool(Path(directory, "pool.npz"), 50_000)}
        arch, image_count, batch_size = (
            ("resnet18", 10_240, 512) if runner.device.type == "cuda" else ("small-cnn", 384, 128)
        )
        make_timer = partial(make_epsbench_timer, runner, "fast", arch, image_count, batch_size)
        seconds = time_interleaved({name: make_timer(settings) for name, settings in variants.items()})
    default_seconds = seconds.pop("sgd")
    for name in seconds:
        ratio = seconds[name] / default_seconds
        runner.record_metric(f"Single-step epoch time with {name} relative to the default, {arch}", ratio, maximum=1.1)


def measure_pool_memory(runner: BenchmarkRunner) -> None:
    command = "run --defense natural --attack clean --dataset cifar10 --arch small-cnn --epochs 1 --n 100 --device cpu"
    peaks = []
    for image_count in 50_000, 500_000:
        with tempfile.TemporaryDirectory() as directory:
            pool = write_pool(Path(directory, "pool.npz"), image_count)
            settings = f"--set=recipe.extra_data={pool}", "--set=recipe.train_images=10000"
            peaks.append(runner.run_command(*command.split(), *settings, "--out", directory).peak_gib)
    runner.record_metric("Peak memory with a tenfold extra pool", peaks[1] / peaks[0], maximum=1.05, gib=peaks)


def measure_paper_ratios(runner: BenchmarkRunner) -> None:
    """Measure the ratios of PGD-20 to SSDS-p epoch time that the SSDS paper reports."""
    image_count, batch_size = (2560, 128) if runner.device.type == "cuda" else (32, 32)
    for arch in ("resnet50", "vgg19"):
        timers = {
            "pgd": make_epsbench_timer(runner, "pgd", arch, image_count, batch_size, steps=20),
            "ssds": make_epsbench_timer(runner, "ssds-p", arch, image_count, batch_size),
        }
        seconds = time_interleaved(timers, round_count=2)
        ratio = seconds["pgd"] / seconds["ssds"]
        runner.record_metric(f"PGD-20 epoch time relative to SSDS-p, {arch}", ratio, batch_size=batch_size, **seconds)


def measure_peak_memory(runner: BenchmarkRunner) -> None:
    command = "run --defense ssds-p --dataset cifar10 --arch small-cnn --epochs 2 --n 1000 --device cpu"
    with tempfile.TemporaryDirectory() as output_directory:
        result = runner.run_command(*command.split(), "--out", output_directory)
    runner.record_metric("Peak GiB of CIFAR-10 SSDS-p training", result.peak_gib, maximum=3)


if __name__ == "__main__":
    parts = {
        "plain": measure_pgd_speedup,
        "ssds": measure_ssds_epoch,
        "defenses": measure_all_defenses,
        "recipe": measure_recipe_overheads,
        "pool": measure_pool_memory,
        "paper": measure_paper_ratios,
        "memory": measure_peak_memory,
    }
    BenchmarkRunner(__doc__, parts).run_parts()
