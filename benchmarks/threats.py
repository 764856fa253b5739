"""Measures `race` in L1 against pyautoattack, certification's throughput, and the scaling of each other evaluation."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from safetensors.torch import save_file

import epsbench
from attacks import compare_survivors, count_passes, evaluate_attack, time_race
from common import BenchmarkRunner
from epsbench import Threat
from epsbench.core.corruptions import SCORED_TYPES, SEVERITIES
from epsbench.data.builtin import BuiltinDataset
from reference_models import L1_CASES, PGD_CASE, run_reference_autoattack

# Each entry has the options of an evaluation, and the smaller of its two image counts. Budgets are reduced where the
# default would take hours on a CPU.
_SCALING_CASES = {
    "L1 race": ({"attack": "race", "norm": "l1"}, 20),
    "L0 race": ({"attack": "race", "norm": "l0"}, 20),
    "sparse-rs, 200 queries": ({"attack": "sparse-rs", "norm": "l0", "set": {"sparse-rs.queries": 200}}, 20),
    "union of L∞ and L2": ({"attack": "race", "threat": "linf,l2"}, 20),
    "corruptions": ({"attack": "corruptions"}, 20),
    "certify, 200 samples": ({"attack": "certify", "norm": "l2", "set": {"certify.sample_count": 200}}, 10),
    "pgd-targeted, 20 steps": ({"attack": "pgd-targeted", "set": {"pgd-targeted.steps": 20}}, 20),
    "autoattack-rand, 20 iterations": ({"attack": "autoattack-rand", "set": {"attack.iterations": 20}}, 20),
    "autoattack-plus, 2 iterations": (
        {"attack": "autoattack-plus", "set": {"attack.iterations": 2, "attack.queries": 20}},
        5,
    ),
}


def measure_l1_race(runner: BenchmarkRunner) -> None:
    for case in L1_CASES:
        model, batch = case.load_model(runner), case.load_batch(runner)
        result = time_race(runner, case, model, batch)
        reference = run_reference_autoattack(model, batch, case.threat)
        excess_count, details = compare_survivors(result, reference)
        runner.record_metric(
            f"{case.name}: L1 race's accuracy above AutoAttack's, in points",
            100 * excess_count / len(batch),
            maximum=0.3,
            image_count=len(batch),
            **details,
        )
        runner.record_metric(
            f"{case.name}: L1 race's speedup over AutoAttack",
            reference["wall_seconds"] / result["wall_seconds"],
            minimum=30,
            reference_seconds=reference["wall_seconds"],
            pass_ratio=reference["passes"] / count_passes([result]),
        )


def measure_certification(runner: BenchmarkRunner) -> None:
    model, batch = PGD_CASE.load_model(runner), PGD_CASE.load_batch(runner, 1000)
    threat, settings = Threat.parse({"norm": "l2", "eps": 0.25}), {"certify.sample_count": 1000}

    @torch.no_grad()
    def run_plain_forward(batch_size: int) -> None:
        for images in batch.images.split(batch_size):
            model(images)

    ratios = []
    for _ in range(3):
        plain_seconds = min(runner.time_call(partial(run_plain_forward, size))[1] for size in (50, 100, 250, 1000))
        (result,) = evaluate_attack(runner, model, batch[:10], threat, "certify", set=settings)
        ratios.append(result["forward_passes"] / result["seconds"] / (len(batch) / plain_seconds))
    runner.record_metric("Certification's throughput relative to plain forward passes", median(ratios), minimum=0.9)


def write_noisy_copies(directory: Path, runner: BenchmarkRunner, image_count: int) -> None:
    """Write files in the layout of CIFAR-10-C. Every type is Gaussian noise, which is enough for a timing."""
    batch = BuiltinDataset("cifar10", runner.data_directory).test.get_range(0, image_count).load_batch()
    np.save(directory / "labels.npy", batch.labels.repeat(len(SEVERITIES)))
    for name in SCORED_TYPES:
        images = torch.cat([batch.images + 0.02 * level * torch.randn_like(batch.images) for level in SEVERITIES])
        np.save(directory / f"{name}.npy", images.clamp(0, 1).mul(255).round().byte().permute(0, 2, 3, 1).contiguous())


def measure_scaling(runner: BenchmarkRunner) -> None:
    """Time each evaluation at two sizes ten times apart, through the Python API and through the command."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_noisy_copies(directory, runner, 200)
        weights = {key: value.contiguous() for key, value in PGD_CASE.load_model(runner).state_dict().items()}
        save_file(weights, directory / "model.safetensors")
        shared = {"dataset": "cifar10", "arch": "small-cnn", "weights": directory / "model.safetensors"}
        epsbench.run(**shared, data_dir=runner.data_directory, attack="fgsm", n=2, out=directory, progress=False)
        for title, (case_options, small_count) in _SCALING_CASES.items():
            settings = case_options.get("set", {}) | ({"corruptions.directory": name} if title == "corruptions" else {})
            seconds = {}
            for count in small_count, 10 * small_count:
                options = shared | case_options | {"n": count, "set": [f"{k}={v}" for k, v in settings.items()]}
                run = partial(epsbench.run, **options, data_dir=runner.data_directory, progress=False)
                seconds[f"api_{count}"] = runner.time_call(partial(run, out=tempfile.mkdtemp(dir=name)))[1]
                arguments = [f"--set={each}" for each in options.pop("set")] + [
                    f"--{k}={v}" for k, v in options.items()
                ]
                command_result = runner.run_command("run", *arguments, "--out", tempfile.mkdtemp(dir=name))
                seconds[f"command_{count}"] = command_result.seconds
            ratio = seconds[f"api_{10 * small_count}"] / seconds[f"api_{small_count}"]
            runner.record_metric(f"{title}: time for ten times the images", ratio, maximum=11, **seconds)


if __name__ == "__main__":
    parts = {"l1": measure_l1_race, "certify": measure_certification, "scaling": measure_scaling}
    BenchmarkRunner(__doc__, parts).run_parts()
