"""Compares `race`, `eps-sweep` and `autoattack` with pyautoattack."""

import json
import tempfile
import time
from functools import partial
from statistics import median
from typing import Any

import torch
from pyautoattack import AutoAttack
from torch import nn

import epsbench
from common import BenchmarkRunner
from constraint_relaxation import run_constraint_relaxation
from epsbench import Batch, Threat
from epsbench.core.seeding import fork_seeded_rng
from epsbench.runtime.devices import get_machine_info
from epsbench.runtime.optimized import optimize_model
from epsbench.runtime.sync_counting import count_host_syncs
from epsbench_attacks.race.attack import Race
from reference_models import (
    NATURAL_RESNET_CASE,
    PGD_CASE,
    REFERENCE_CASES,
    SWEEP_CASES,
    TIMED_CASES,
    ReferenceCase,
    load_example_resnet,
    run_reference_autoattack,
)

_VERSION_3_STEP_COUNT = 475
"""The count of `measure_sequential_steps` for version 3 of `race`, against which the target is set."""


def evaluate_attack(
    runner: BenchmarkRunner, model: nn.Module, batch: Batch, threat: Threat, attack: str, **options: Any
) -> list[dict]:
    """Return the evaluations of `attack`, each with the added keys `wall_seconds` and `cpu_seconds`.

    They time the whole call, which includes copying and optimizing the model, clean accuracy and records.
    """
    arguments = {"eps": threat.eps, "norm": threat.norm, "attack": attack, "device": str(runner.device), **options}
    cpu_start_time = time.process_time()
    evaluations, seconds = runner.time_call(
        lambda: epsbench.evaluate(model, batch.images, batch.labels, **arguments).cells
    )
    times = {"wall_seconds": seconds, "cpu_seconds": time.process_time() - cpu_start_time}
    return [evaluation | times for evaluation in evaluations if evaluation["attack"] != "clean"]


def count_passes(evaluations: list[dict]) -> int:
    return sum(evaluation["forward_passes"] + evaluation["backward_passes"] for evaluation in evaluations)


def compare_survivors(result: dict[str, Any], reference: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """Return how many more images are robust in `result` than in `reference`, and the details for a metric."""
    indices, reference_indices = set(result["survivors"]), set(reference["survivors"])
    return len(indices) - len(reference_indices), {
        "reference_robust_count": len(reference_indices),
        "missed": sorted(indices - reference_indices),
        "extra": sorted(reference_indices - indices),
        "flags": result["flags"],
    }


def compare_race_with_reference(
    runner: BenchmarkRunner, case: ReferenceCase, reference: dict[str, Any]
) -> float | None:
    """Record how `race` compares with AutoAttack's result `reference`. Return the speedup if it has a target."""
    model, batch = case.load_model(runner), case.load_batch(runner)
    result = time_race(runner, case, model, batch)
    excess_count, details = compare_survivors(result, reference)
    runner.record_metric(
        f"{case.name}: robust images above AutoAttack's",
        excess_count,
        maximum=0,
        image_count=len(batch),
        **details,
        race_seconds=result["wall_seconds"],
    )
    runner.record_metric(
        f"{case.name}: AutoAttack's passes relative to race's",
        reference["passes"] / count_passes([result]),
        minimum=15 if case is NATURAL_RESNET_CASE else None,
        race_passes=count_passes([result]),
    )
    if reference["machine"] != get_machine_info(runner.device).model_dump():
        return None
    # On one thread, CPU time equals the elapsed time on an idle machine, and excludes other processes on a busy one.
    clock = "cpu_seconds" if runner.device.type == "cpu" and torch.get_num_threads() == 1 else "wall_seconds"
    speedup, has_target = reference[clock] / result[clock], case.is_robust and not case.autoattack_stages
    runner.record_metric(
        f"{case.name}: race's speedup over AutoAttack",
        speedup,
        minimum=150 if has_target else None,
        reference_seconds=reference[clock],
    )
    return speedup if has_target else None


def time_race(runner: BenchmarkRunner, case: ReferenceCase, model: nn.Module, batch: Batch) -> dict[str, Any]:
    """Return the evaluation with the median time, after a warm-up that keeps library imports out of the timings."""
    evaluate_attack(runner, model, batch[:2], case.threat, "fgsm")
    repeats = [evaluate_attack(runner, model, batch, case.threat, "race")[0] for _ in range(3 if case.is_robust else 1)]
    return sorted(repeats, key=lambda evaluation: evaluation["cpu_seconds"])[len(repeats) // 2]


def record_median_speedup(runner: BenchmarkRunner, results: list[float | None]) -> None:
    if speedups := [speedup for speedup in results if speedup]:
        runner.record_metric("race's median speedup on robust models", median(speedups), minimum=200)


def measure_race(runner: BenchmarkRunner) -> None:
    """Compare `race` with the cached AutoAttack results, using the times that are stored with them."""
    results = [
        compare_race_with_reference(runner, case, case.load_autoattack_result(runner)) for case in REFERENCE_CASES
    ]
    record_median_speedup(runner, results)


def measure_race_uncached(runner: BenchmarkRunner) -> None:
    """Compare `race` on each robust model with an AutoAttack run that is timed in this process."""
    results = []
    for case in TIMED_CASES:
        reference = run_reference_autoattack(case.load_model(runner), case.load_batch(runner), case.threat)
        results.append(compare_race_with_reference(runner, case, reference))
    record_median_speedup(runner, results)


def measure_constraint_relaxation(runner: BenchmarkRunner) -> None:
    for case in (case for case in REFERENCE_CASES if case.name in ("pgd", "trades-silu", "fast")):
        model, batch = case.load_model(runner), case.load_batch(runner)
        result = time_race(runner, case, model, batch)
        robust_indices, seconds = runner.time_call(partial(run_constraint_relaxation, model, batch, case.threat))
        runner.record_metric(
            f"{case.name}: race's speedup over Constraint Relaxation",
            seconds / result["wall_seconds"],
            minimum=8,
            baseline_seconds=seconds,
            baseline_robust_count=len(robust_indices),
            race_robust_count=len(result["survivors"]),
        )


def measure_sequential_steps(runner: BenchmarkRunner) -> None:
    """Count what decides the time on a GPU: gradient steps and host synchronizations, at a GPU's batch size."""
    batch = PGD_CASE.load_batch(runner, 10_000)
    model = optimize_model(PGD_CASE.load_model(runner), batch.images[:4], batch_size=2048)
    batch = batch[model.check_correct(batch.images, batch.labels)]
    with fork_seeded_rng("steps"), count_host_syncs() as sync_count:
        Race().propose(model, batch, PGD_CASE.threat)
    step_count = model.state.passes.gradient_step_count
    runner.record_metric("race's gradient steps on 10,000 images", step_count, maximum=_VERSION_3_STEP_COUNT // 2)
    runner.record_metric(
        "host synchronizations per step", sync_count.value / step_count, maximum=1 / 4, count=sync_count.value
    )


def measure_sweep(runner: BenchmarkRunner) -> None:
    """Compare `eps-sweep` with a separate run of `race` at each of its 17 radii, of which index 8 is the case's eps."""
    for case in SWEEP_CASES:
        model, batch, threat = case.load_model(runner), case.load_batch(runner, 1000), case.threat
        sweep_results = evaluate_attack(runner, model, batch, threat, "eps-sweep")
        threats = (threat.model_copy(update={"eps": threat.eps * step / 8}) for step in range(17))
        race_results = [evaluate_attack(runner, model, batch, scaled_threat, "race")[0] for scaled_threat in threats]
        differences = [
            100 * (sweep_result["accuracy"] - race_result["accuracy"])
            for sweep_result, race_result in zip(sweep_results, race_results, strict=True)
        ]
        runner.record_metric(
            f"{case.name}: the sweep's passes relative to one race run",
            count_passes(sweep_results) / count_passes(race_results[8:9]),
            maximum=5,
        )
        runner.record_metric(
            f"{case.name}: largest difference from a separate race run, points",
            round(max(map(abs, differences)), 6),
            maximum=0.3,
            min_difference=min(differences),
            max_difference=max(differences),
        )


def measure_scaling(runner: BenchmarkRunner) -> None:
    PGD_CASE.load_model(runner)  # This writes the weights file if it is missing.
    command = "run --dataset cifar10 --arch small-cnn --attack race --json"
    arguments = [*command.split(), "--device", runner.device, "--weights", PGD_CASE.get_weights_path(runner)]
    seconds, peak_gib = {}, {}
    for image_count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as output_directory:
            result = runner.run_command(*arguments, "--n", image_count, "--out", output_directory)
        seconds[image_count] = json.loads(result.stdout)["cells"][1]["seconds"]
        peak_gib[image_count] = result.peak_gib
    runner.record_metric(
        "race's time on 10,000 images relative to 1,000",
        seconds[10_000] / seconds[1000],
        maximum=11,
        seconds=seconds[10_000],
    )
    runner.record_metric(
        "race's peak memory on 10,000 images relative to 1,000",
        peak_gib[10_000] / peak_gib[1000],
        maximum=1.15,
        peak_gib=peak_gib[10_000],
    )


def measure_imagenet_model(runner: BenchmarkRunner) -> None:
    """Time `race` with 1,000 classes, on CIFAR-10 images resized to 224×224 and labeled by the model's predictions."""
    import numpy as np
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images = nn.functional.interpolate(PGD_CASE.load_batch(runner, 16).images.cpu(), 224, mode="bicubic").clamp(0, 1)
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        np.savez(f"{directory}/images.npz", x_test=images, y_test=model((images - mean) / std).argmax(dim=1))
        command = "run --model timm:resnet18.a1_in1k --dataset images.npz --eps 4/255 --json"
        result = runner.run_command(*command.split(), "--device", runner.device, cwd=directory)
    evaluation = json.loads(result.stdout)["cells"][1]
    runner.record_metric(
        "1,000 classes: race's seconds per image",
        evaluation["seconds"] / evaluation["n"],
        peak_gib=result.peak_gib,
        accuracy=evaluation["accuracy"],
        flags=evaluation["flags"],
    )


def measure_autoattack(runner: BenchmarkRunner) -> None:
    """Compare `autoattack` with pyautoattack, both with the same reduced budget.

    The full ensemble takes minutes per robust image on a CPU, so only gpu.py runs it. The radius here is so small that
    nearly the whole batch goes through all four stages.
    """
    iteration_count, query_count = 1, 50
    model, threat = load_example_resnet().to(runner.device), Threat.parse({"eps": "0.05/255"})
    batch = PGD_CASE.load_batch(runner, 250)
    reference_attack = AutoAttack(model, eps=threat.radius, seed=0, device=runner.device)
    reference_attack.apgd.n_iter = reference_attack.apgd_targeted.n_iter = reference_attack.fab.n_iter = iteration_count
    reference_attack.square.n_queries = query_count
    predictions, reference_seconds = runner.time_call(
        lambda: reference_attack.run_standard_evaluation(batch.images, batch.labels)[1]
    )
    budget = {"autoattack.iterations": iteration_count, "autoattack.queries": query_count}
    (epsbench_result,) = evaluate_attack(runner, model, batch, threat, "autoattack", set=budget)
    reference_indices = (predictions == batch.labels).nonzero()[:, 0].tolist()
    runner.record_metric(
        "autoattack's speedup over pyautoattack, ResNet-18",
        reference_seconds / epsbench_result["wall_seconds"],
        minimum=1.5,
        reference_seconds=reference_seconds,
        epsbench_seconds=epsbench_result["wall_seconds"],
        has_same_robust_images=epsbench_result["survivors"] == reference_indices,
    )


if __name__ == "__main__":
    parts = {
        "race": measure_race,
        "race-now": measure_race_uncached,
        "relaxation": measure_constraint_relaxation,
        "steps": measure_sequential_steps,
        "sweep": measure_sweep,
        "scaling": measure_scaling,
        "classes": measure_imagenet_model,
        "autoattack": measure_autoattack,
    }
    BenchmarkRunner(__doc__, parts).run_parts()
