"""Converts a model's results to RobustBench's `model_info`, if they follow its protocol."""

from fractions import Fraction
from typing import Any

from epsbench.analysis.corruptions import score_corruptions
from epsbench.analysis.grouping import BenchmarkResults, SeedResults
from epsbench.analysis.results import RunResults
from epsbench.core.corruptions import SCORED_TYPES, SEVERITIES
from epsbench.core.errors import InputError
from epsbench.core.manifests import get_attack_manifest
from epsbench.core.threats import Threat, format_radius

_IMAGE_COUNT = 10_000
_THREATS = {
    "cifar10": (Threat(norm="linf", eps=Fraction(8, 255)), Threat(norm="l2", eps=Fraction(1, 2))),
    "cifar100": (Threat(norm="linf", eps=Fraction(8, 255)),),
}


def select_model_info(
    results: RunResults, model_name: str | None, seed_number: int | None, threat_name: str
) -> tuple[SeedResults, dict[str, Any]]:
    """Return the one matching result that follows the protocol of `threat_name`, and its measured fields."""
    is_corruptions, exported, errors = threat_name == "corruptions", [], []
    for benchmark, seed in results.iterate_seeds():
        is_selected = model_name in (None, seed.model.name) and seed_number in (None, seed.seed)
        if is_selected and (is_corruptions or benchmark.threat.norm == threat_name):
            try:
                exported.append((seed, _build_model_info(benchmark, seed, is_corruptions)))
            except InputError as error:
                errors.append(f"{seed.model.name}: {error}")
    if len(exported) > 1:
        names = ", ".join(f"{seed.model.name} (seed {seed.seed})" for seed, _ in exported)
        raise InputError(f"several results can be exported: {names}; select one with --model and --seed")
    if not exported:
        raise InputError(
            "; ".join(dict.fromkeys(errors)) or f"no result matches --model, --seed and --threat {threat_name}"
        )
    return exported[0]


def _build_model_info(benchmark: BenchmarkResults, seed: SeedResults, is_corruptions: bool) -> dict[str, Any]:
    """Return the measured fields of `model_info`. Raise InputError for the first departure from the protocol."""
    clean, data = seed.find_largest_evaluation("clean"), benchmark.data
    if data.name not in _THREATS or data.classes != int(data.name.removeprefix("cifar")):
        raise InputError(f"the data set is {data.name}, and only cifar10 and cifar100 can be exported")
    if not clean or clean.n != _IMAGE_COUNT:
        raise InputError(f"the protocol needs all {_IMAGE_COUNT:,} test images, not {data.n:,}")
    if clean.outcome.expected_correct is not None:
        raise InputError("RobustBench does not accept stochastic models")
    accuracy = _get_corruption_accuracy(seed) if is_corruptions else _get_attack_accuracy(benchmark, seed)
    fields = {
        "dataset": data.name,
        "number_forward_passes": 1,
        "eps": None if is_corruptions else format_radius(benchmark.threat.eps),
        "clean_acc": _format_percent(clean.accuracy()),
        "reported": _format_percent(accuracy),
        "corruptions_acc" if is_corruptions else "autoattack_acc": _format_percent(accuracy),
    }
    if not is_corruptions and seed.worst_case and seed.worst_case.accuracy < accuracy:
        fields["external"] = _format_percent(seed.worst_case.accuracy)
    return fields


def _get_attack_accuracy(benchmark: BenchmarkResults, seed: SeedResults) -> float:
    threats, label = _THREATS[benchmark.data.name], get_attack_manifest().robustbench_attack
    if benchmark.threat not in threats:
        raise InputError(f"the protocol's threat is {' or '.join(map(str, threats))}, not {benchmark.threat}")
    evaluation = seed.find_largest_evaluation(label)
    if not evaluation or evaluation.n != _IMAGE_COUNT:
        raise InputError(f"the protocol needs {label} with its default settings on all {_IMAGE_COUNT:,} images")
    if warnings := seed.get_warnings(evaluation):
        raise InputError(f"the result of {label} is unreliable: {warnings[0]}")
    return evaluation.accuracy()


def _get_corruption_accuracy(seed: SeedResults) -> float:
    score, cells = score_corruptions(seed), {(name, level) for name in SCORED_TYPES for level in SEVERITIES}
    if not score or score.image_count != _IMAGE_COUNT or not cells <= score.evaluations.keys():
        raise InputError(f"the protocol needs all {len(cells)} corruption cells on {_IMAGE_COUNT:,} images")
    if warnings := [flag.text for flag in score.flags if flag.is_unreliable]:
        raise InputError(f"the result is unreliable: {warnings[0]}")
    return score.accuracy


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.2f}"
