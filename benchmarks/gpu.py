"""Measures every GPU target, the most important first. It stops after ten minutes, and is sized for an H100.

Each part runs in its own process, and each figure is saved when it is measured. `--tiny` is a smoke test for a CPU.
"""

import copy
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torchvision.models import VisionTransformer

import epsbench
import training
from attacks import compare_survivors, evaluate_attack
from common import BenchmarkRunner
from epsbench import Batch, Threat
from epsbench.core.attack import margin_loss
from epsbench.data.builtin import BuiltinDataset
from epsbench.models.architectures import build_model
from epsbench.runtime.cost import CountingModel, PassCounter
from epsbench.runtime.devices import measure_seconds
from epsbench.runtime.optimized import optimize_model
from reference_models import run_reference_autoattack

TOTAL_TIMEOUT_SECONDS = 590
PART_TIMEOUT_SECONDS = 200


def run_doctor(runner: BenchmarkRunner) -> None:
    command = [sys.executable, "-m", "epsbench", "doctor", "--json", "--device", str(runner.device)]
    process, seconds = runner.time_call(lambda: subprocess.run(command, stdout=subprocess.PIPE, text=True))
    checks = json.loads(process.stdout)["checks"]
    failures = [f"{check['name']}: {check['detail']}" for check in checks if check["status"] == "failed"]
    (runner.cache_directory / "doctor.json").write_text(process.stdout)
    runner.record_metric("bench doctor, failed checks", len(failures), maximum=0, failures=failures)
    runner.record_metric("bench doctor, seconds", seconds, maximum=120)


def load_robust_case(runner: BenchmarkRunner, image_count: int) -> tuple[nn.Module, Batch, Threat]:
    """Return a ResNet-18 after 15 epochs of `speedrun`'s N-FGSM, which is cached, test images and the threat."""
    dataset, eps = ("digits", "0.3") if runner.is_tiny else ("cifar10", "8/255")
    speedrun_options = {"study": "speedrun", "defense": "n-fgsm", "epochs": 15}
    options = {"defense": "natural", "epochs": 1} if runner.is_tiny else speedrun_options
    directory = runner.cache_directory / "gpu-model"
    results = epsbench.run(
        **options, attack="clean", n=100, data_dir=runner.data_directory, out=directory, device=str(runner.device)
    )
    if results.failures:
        raise SystemExit(str(results.failures))
    split = BuiltinDataset(dataset, runner.data_directory).test.take_subset(8 if runner.is_tiny else image_count)
    model = epsbench.load_model(directory / results.trainings[0]["weights"])
    return model.to(runner.device), split.load_batch(runner.device), Threat.parse({"eps": eps})


def measure_race(runner: BenchmarkRunner) -> None:
    model, batch, threat = load_robust_case(runner, 10_000)
    evaluate_attack(runner, model, batch[:2], threat, "fgsm")  # This keeps library imports out of the timing.
    (result,) = evaluate_attack(runner, model, batch, threat, "race")
    runner.record_metric(
        "race on ResNet-18 and 10,000 images, seconds",
        result["seconds"],
        maximum=5,
        **{key: result[key] for key in ("wall_seconds", "n", "accuracy", "backend", "flags")},
    )


def measure_autoattack(runner: BenchmarkRunner) -> None:
    model, batch, threat = load_robust_case(runner, 1000)
    (result,) = evaluate_attack(runner, model, batch, threat, "autoattack")
    runner.record_metric("autoattack on ResNet-18 and 1,000 images, seconds", result["wall_seconds"])
    reference_result = run_reference_autoattack(model, batch, threat)
    # `evaluate_attack` numbers the images of `batch` from 0.
    _, details = compare_survivors(
        result | {"survivors": batch.indices[result["survivors"]].tolist()}, reference_result
    )
    runner.record_metric(
        "autoattack's speedup over pyautoattack's defaults",
        reference_result["wall_seconds"] / result["wall_seconds"],
        minimum=4,
        backend=result["backend"],
        reference_seconds=reference_result["wall_seconds"],
        **details,
    )


def build_vit(is_tiny: bool) -> tuple[nn.Module, int]:
    """Return a random ViT-B/16 and its image size."""
    image_size, layer_count, width = (32, 1, 24) if is_tiny else (224, 12, 768)
    model = VisionTransformer(image_size, 16, layer_count, 12, width, 4 * width)
    nn.init.normal_(model.heads.head.weight, std=0.02)  # torchvision's zeros would make every gradient 0.
    return model, image_size


def build_wide_resnet(is_tiny: bool) -> tuple[nn.Module, int]:
    """Return a random WRN-28-10 and its image size."""
    return build_model("wrn-10-1" if is_tiny else "wrn-28-10", (3, 32, 32), 10), 32


def measure_gradients(runner: BenchmarkRunner) -> None:
    """Time input gradients against the eager model's. The slow set-up of `compile` comes last."""
    for backend in ("auto",) if runner.is_tiny else ("auto", "compile"):
        for name, build_network in {"WRN-28-10": build_wide_resnet, "ViT-B/16": build_vit}.items():
            compare_gradient_speed(runner, name, build_network, backend)


def compare_gradient_speed(
    runner: BenchmarkRunner, name: str, build_network: Callable[[bool], tuple[nn.Module, int]], backend: str
) -> None:
    torch.manual_seed(0)
    network, image_size = build_network(runner.is_tiny)
    network.to(runner.device).eval().requires_grad_(False)
    images = torch.rand(4 if runner.is_tiny else 256, 3, image_size, image_size, device=runner.device)
    labels = torch.zeros(len(images), dtype=torch.long, device=runner.device)
    # At this micro-batch size, `images` fill the smallest compiled bucket, so the model is compiled only once.
    batch_size = 8 * len(images) if backend == "compile" else len(images)
    optimized, set_up_seconds = runner.time_call(
        partial(optimize_model, copy.deepcopy(network), images[:4], batch_size, backend=backend)
    )
    eager_seconds, seconds = (
        measure_seconds(partial(model.gradient, images, margin_loss, labels), runner.device, repeat_count=10)
        for model in (CountingModel(network, PassCounter()), optimized)
    )
    runner.record_metric(
        f"{name} gradients' speedup over eager, --backend {backend}",
        eager_seconds / seconds,
        minimum=2,
        implementation=str(optimized.function.implementation),
        has_overflowed=optimized.state.overflow_flag.is_set(),
        set_up_seconds=set_up_seconds,
        images_per_second=len(images) / seconds,
    )


def run_cuda_tests(runner: BenchmarkRunner) -> None:
    command = [sys.executable, "-m", "pytest", "-n0" if runner.is_tiny else "--maxprocesses=8", "tests/gpu"]
    if process_status := subprocess.run(command, cwd=Path(__file__).parents[1]).returncode:
        raise SystemExit(process_status)
    runner.record_metric("Exit status of the CUDA tests", process_status)


if __name__ == "__main__":
    parts = {
        "doctor": run_doctor,
        "race": measure_race,
        "autoattack": measure_autoattack,
        "gradients": measure_gradients,
        "training": training.measure_pgd_speedup,
        "tests": run_cuda_tests,
    }
    runner = BenchmarkRunner(__doc__, parts, has_tiny_mode=True)
    if runner.device.type != "cuda" and not runner.is_tiny:
        sys.exit(f"this benchmark needs a CUDA device or --tiny, but device={runner.device}")
    runner.run_isolated_parts(PART_TIMEOUT_SECONDS, TOTAL_TIMEOUT_SECONDS)
