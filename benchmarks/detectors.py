"""Measures the false positives, detections and overhead of the mismatch and discontinuity detectors."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as transforms

import epsbench
from attacks import evaluate_attack
from common import BenchmarkRunner
from epsbench import Batch, Threat
from epsbench.core import gradient_masking
from epsbench.core.records import Evaluation
from epsbench.core.seeding import fork_seeded_rng
from epsbench.data.builtin import BuiltinDataset
from epsbench.models.architectures import Normalized, small_cnn
from epsbench.models.inspection.normalization import IDENTITY, WELL_KNOWN, Normalization
from epsbench.models.loading import loader
from epsbench.runtime.optimized import optimize_model
from epsbench_attacks.race import attack as race_attack
from reference_models import PGD_CASE, REFERENCE_CASES, run_reference_autoattack

DISTRIBUTION_SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda images: images,
    **{f"noise {std}": lambda images, std=std: images + std * torch.randn_like(images) for std in (0.04, 0.1, 0.2)},
    **{f"contrast {factor}": partial(transforms.adjust_contrast, contrast_factor=factor) for factor in (0.2, 0.6, 1.8)},
    "brighter": lambda images: images + 0.25,
    "darker": lambda images: images * 0.4,
    "fog": lambda images: 0.5 * images + 0.4,
    "blur": partial(transforms.gaussian_blur, kernel_size=7, sigma=1.2),
    "gray": lambda images: images.mean(dim=1, keepdim=True).expand_as(images),
    "jpeg": lambda images: transforms.jpeg((255 * images).byte().cpu(), 15).to(images) / 255,
    "impulse": lambda images: torch.where(torch.rand_like(images) < 0.05, torch.rand_like(images).round(), images),
}


@dataclass(frozen=True)
class DetectorCase:
    """`network` expects `normalization`, and is attacked under `threat`."""

    name: str
    network: nn.Module
    normalization: Normalization
    batch: Batch
    threat: Threat

    @property
    def model(self) -> nn.Module:
        return Normalized(self.network, self.normalization.mean, self.normalization.std).to(self.batch.images.device)


class KWinnersTakeAll(nn.Module):
    """k-winners-take-all (Xiao, Zhong and Zheng, 2020): all but the largest `fraction` of activations become 0."""

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self.fraction = fraction

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.flatten(1)
        smallest_kept = flat.kthvalue(int(flat.shape[1] * (1 - self.fraction)), keepdim=True).values
        return inputs.where(inputs > smallest_kept[..., None, None], 0)


def load_detector_cases(runner: BenchmarkRunner) -> Iterator[DetectorCase]:
    """Yield the correctly loaded models: the reference cases, and an ImageNet model on resized CIFAR-10 images."""
    import timm

    for case in REFERENCE_CASES:
        model, batch = case.load_model(runner), case.load_batch(runner, 1000)
        if isinstance(model, Normalized):
            normalization = Normalization.from_tensors(model.mean, model.std)
            yield DetectorCase(case.name, model.network, normalization, batch, case.threat)
        else:
            yield DetectorCase(case.name, model, IDENTITY, batch, case.threat)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(runner.device)
    images = F.interpolate(PGD_CASE.load_batch(runner, 32).images, 224, mode="bicubic").clamp(0, 1)
    normalization = WELL_KNOWN["ImageNet's statistics"]
    with torch.no_grad():
        predictions = network(normalization.normalize_images(images)).argmax(dim=1)
    batch = Batch(images, predictions, torch.arange(32, device=runner.device))
    yield DetectorCase("timm:resnet18.a1_in1k", network, normalization, batch, Threat.parse({"eps": "4/255"}))


def is_mismatch_flagged(
    runner: BenchmarkRunner, network: nn.Module, normalization: Normalization, batch: Batch
) -> bool:
    options = {} if normalization == IDENTITY else {"mean": normalization.mean, "std": normalization.std}
    arguments = {"eps": 0, "attack": "clean", "device": str(runner.device), **options}
    (record,) = epsbench.evaluate(network, batch.images[:128], batch.labels[:128], **arguments).records
    assert isinstance(record, Evaluation)
    return bool(record.outcome.doubts)


def measure_false_positives(runner: BenchmarkRunner) -> None:
    for case in load_detector_cases(runner):
        batch, false_positives = case.batch[:128], []
        with fork_seeded_rng("shift"):
            shifted = {
                name: Batch(shift(batch.images).clamp(0, 1), batch.labels, batch.indices)
                for name, shift in DISTRIBUTION_SHIFTS.items()
            }
        shifted["one class"] = case.batch[case.batch.labels == case.batch.labels.mode().values]
        model = optimize_model(copy.deepcopy(case.model), batch.images[:4])
        for name, data in shifted.items():
            if is_mismatch_flagged(runner, case.network, case.normalization, data):
                false_positives.append(f"mismatch: {name}")
            with fork_seeded_rng("tripwire"):
                if gradient_masking.detect_gradient_masking(model, data, case.threat):
                    false_positives.append(f"gradients: {name}")
        with fork_seeded_rng("tripwire"):
            points = case.threat.random_start(batch.images[:8]).lerp(batch.images[:8], 0.5)
        scores = [
            round(score, 3)
            for score in gradient_masking.measure_discontinuity(model.exact, points, batch.labels[:8], case.threat)
        ]
        runner.record_metric(
            f"{case.name}: false positives",
            len(false_positives),
            maximum=0,
            check_count=2 * len(shifted),
            failed_checks=false_positives,
            discontinuity=scores,
        )


def measure_detections(runner: BenchmarkRunner) -> None:
    for case in load_detector_cases(runner):
        correct_normalization, channel_count = case.normalization, case.batch.images.shape[1]
        if correct_normalization == IDENTITY:
            mismatches = {"unnecessary": (case.network, WELL_KNOWN["CIFAR-10's statistics"])}
        else:
            mismatches = {"missing": (case.network, IDENTITY), "twice": (case.model, correct_normalization)}
        mismatches["[−1, 1]"] = case.network, WELL_KNOWN["the range [−1, 1]"]
        if channel_count == 3 and any(isinstance(layer, nn.ReLU) for layer in case.network.modules()):
            mismatches["GELU for ReLU"] = replace_activations(case.network, nn.GELU), correct_normalization
        missed = [
            name for name, mismatch in mismatches.items() if not is_mismatch_flagged(runner, *mismatch, case.batch)
        ]
        runner.record_metric(
            f"{case.name}: mismatches flagged",
            len(mismatches) - len(missed),
            mismatch_count=len(mismatches),
            missed=missed,
        )


def replace_activations(network: nn.Module, make_activation: Callable[[], nn.Module]) -> nn.Module:
    network = copy.deepcopy(network)
    for name in [name for name, layer in network.named_modules() if isinstance(layer, nn.ReLU)]:
        network.set_submodule(name, make_activation())
    return network


def measure_overhead(runner: BenchmarkRunner) -> None:
    """Time the checks inside `race` on 1,000 images, which is less noisy than the difference between two runs."""
    checks = [
        (loader.ModelLoader, "_check_against_data"),
        (gradient_masking, "_compute_subinterval_errors"),
        (race_attack, "detect_flat_gradients"),
    ]
    for case in (case for case in REFERENCE_CASES if case.is_robust):
        model, batch, fractions = case.load_model(runner), case.load_batch(runner, 1000), []
        for _ in range(3):
            durations: list[float] = []
            with ExitStack() as stack:
                for owner, name in checks:
                    stack.enter_context(patch.object(owner, name, add_timer(getattr(owner, name), durations)))
                (race_result,) = evaluate_attack(runner, model, batch, case.threat, "race")
            fractions.append(sum(durations) / (race_result["wall_seconds"] - sum(durations)))
        percent = 100 * median(fractions)
        runner.record_metric(
            f"{case.name}: percent added to race",
            percent,
            maximum=5,
            seconds=race_result["wall_seconds"],
            flags=race_result["flags"],
        )


def add_timer(function: Callable[..., Any], durations: list[float]) -> Callable[..., Any]:
    """Return a wrapper of `function` that appends the seconds of each call to `durations`."""

    def run_timed(*arguments: Any) -> Any:
        start_time = time.perf_counter()
        result = function(*arguments)
        durations.append(time.perf_counter() - start_time)
        return result

    return run_timed


def measure_escalation(runner: BenchmarkRunner) -> None:
    """Compare `race` with the reference AutoAttack on k-winners-take-all networks that are trained on the digits."""
    data, threat = BuiltinDataset("digits", runner.data_directory), Threat.parse({"eps": 0.1})
    train, test = data.train.load_batch(runner.device), data.test.take_subset(200).load_batch(runner.device)
    for fraction in (0.1, 0.15, 0.25):
        with fork_seeded_rng("winners", fraction):
            model = small_cnn((1, 8, 8), 10, partial(KWinnersTakeAll, fraction)).to(runner.device)
            optimizer = torch.optim.Adam(model.parameters(), 2e-3)
            for indices in torch.cat([torch.randperm(len(train)) for _ in range(8)]).split(64):
                optimizer.zero_grad()
                F.cross_entropy(model(train.images[indices]), train.labels[indices]).backward()
                optimizer.step()
        reference_result = run_reference_autoattack(model.eval(), test, threat)
        (escalated,) = evaluate_attack(runner, model, test, threat, "race")
        (unescalated,) = evaluate_attack(runner, model, test, threat, "race", set={"race.tripwire": False})
        runner.record_metric(
            f"k-winners-take-all, {fraction:.0%}: points above AutoAttack",
            100 * (escalated["accuracy"] - len(reference_result["survivors"]) / len(test)),
            autoattack=len(reference_result["survivors"]) / len(test),
            without_escalation=unescalated["accuracy"],
            speedup=reference_result["wall_seconds"] / escalated["wall_seconds"],
            reliable=escalated["reliable"],
        )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parts = {
        "false-alarms": measure_false_positives,
        "detections": measure_detections,
        "overhead": measure_overhead,
        "escalation": measure_escalation,
    }
    BenchmarkRunner(__doc__, parts).run_parts()
