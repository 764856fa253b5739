"""Reruns a study without any cached result, and compares it with a baseline or stores it as one."""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from epsbench.checking.baseline import Baseline, BaselineEntry, collect_entries, describe_machines
from epsbench.checking.comparison import WORST, CheckResult, check_minimum_accuracy, compare_entries, format_warnings
from epsbench.config.options import MACHINE_SPECIFIC_OPTIONS, RunOptions
from epsbench.config.resolution import resolve_run_config
from epsbench.config.run_config import RunConfig
from epsbench.config.study import Study
from epsbench.core.attack import Clean
from epsbench.core.corruptions import MEAN_LABEL
from epsbench.core.errors import InputError, make_unknown_name_error
from epsbench.core.registry import Plugins
from epsbench.core.threats import Threat
from epsbench.core.user_code.locations import is_built_in
from epsbench.execution.runner import execute_run
from epsbench.models.loading.spec import ModelSpec
from epsbench.reporting.results import Results

log = logging.getLogger(__name__)

_DEFAULT_BASELINE_SEEDS = [0, 1, 2, 3, 4]
_MIN_BASELINE_SEED_COUNT = 3


def check(
    baseline: Path | str | None = None,
    *,
    update: bool = False,
    at_least: Sequence[str] = (),
    allow_new_weights: bool = False,
    margin: float | str | None = None,
    **options: Any,
) -> list[CheckResult]:
    """Do what `bench check` does. `options` are those of `epsbench.run`. The check passes if every result does."""
    path = None if baseline is None else Path(baseline)
    run_options = RunOptions.parse(options)
    minimum_accuracies = dict(map(_parse_minimum_accuracy, at_least))
    if path is None and (update or not minimum_accuracies):
        raise InputError("name a baseline file, or give a minimum accuracy with --at-least")
    if (allow_new_weights and (update or path is None)) or (margin is not None and not allow_new_weights):
        raise InputError("--margin needs --allow-new-weights, which needs a baseline and cannot be used with --update")
    margin_fraction = _parse_margin(margin or 0) if allow_new_weights else None
    stored = None
    if path and (path.exists() or not (update and run_options.has_study_options)):
        stored = Baseline.load(path)
        study = _build_stored_study(stored, path.parent, run_options)
        if not update:
            study = _exclude_later_defenses(study, stored)
        minimum_accuracies = stored.floors | minimum_accuracies
    else:
        study = _build_new_study(run_options, minimum_accuracies)
    if update:
        study = _require_baseline_seeds(study)
    elif stored:
        study = study.model_copy(update={"seeds": [min(study.seeds)]})

    config, results = _run_without_cache(study, run_options, minimum_accuracies)
    entries, machine = collect_entries(results, config.plugin_classes), describe_machines(results)
    checks = [CheckResult(job, False, detail=reason.partition("\n")[0]) for job, reason in results.failures.items()]
    checks += check_minimum_accuracy(minimum_accuracies, results, _list_labels(config))
    if update and path:
        checks += _check_new_entries(stored.cells if stored else {}, entries)
        if all(each.passed for each in checks):
            portable = _pin_model_names(study, lambda spec: spec.label).map_paths(
                lambda study_path: Path(os.path.relpath(study_path, path.parent))
            )
            fields = portable.model_dump(mode="json", exclude_defaults=True, exclude=set(MACHINE_SPECIFIC_OPTIONS))
            Baseline(request=fields, machine=machine, floors=minimum_accuracies, cells=entries).save(path)
    elif stored:
        # CUDA's order of summation varies between runs, and each backend rounds differently.
        is_default_cpu_run = config.devices[0].type == "cpu" and config.execution.backend == "auto"
        is_reproducible = stored.machine == machine and is_default_cpu_run
        checks += compare_entries(stored.cells, entries, is_reproducible, margin_fraction)
    return checks


def _parse_minimum_accuracy(text: str) -> tuple[str, float]:
    """Parse ATTACK=48% or ATTACK=0.48 into the attack's label and a fraction."""
    if match := re.fullmatch(r"\s*(.+?)\s*=\s*(\d*\.?\d+)\s*(%?)\s*", text):
        accuracy = float(match[2]) / (100 if match[3] else 1)
        if accuracy <= 1:
            return match[1], accuracy
    raise InputError(f"--at-least {text!r}: write ATTACK=48% or ATTACK=0.48")


def _parse_margin(value: float | str) -> float:
    """Return `value`, which is in percentage points, as a fraction."""
    if not re.fullmatch(r"\s*\d{0,2}\.?\d+\s*%?\s*", str(value)) or (points := float(str(value).strip("% "))) > 100:
        raise InputError(f"--margin {value}: write a number of percentage points from 0 to 100, such as 0.5")
    return points / 100


def _pin_model_names(study: Study, get_name: Callable[[ModelSpec], str]) -> Study:
    """Name each model, so that its entries keep their names when its file is moved or replaced."""
    models = [spec.model_copy(update={"name": get_name(spec)}) for spec in study.models]
    return study.model_copy(update={"models": models}) if models else study


def _build_stored_study(stored: Baseline, directory: Path, options: RunOptions) -> Study:
    """Return the study of `stored`, whose file is in `directory`, with `options` applied."""
    study = Study.parse(stored.request).map_paths(lambda stored_path: directory / stored_path)
    study = _pin_model_names(study, lambda spec: spec.short_label)  # Format 1 did not store default names.
    if options.defense and "all" not in options.defense:
        # The `set` entries of the defenses that --defense replaces would be rejected as unused.
        replaced_names = {
            name
            for spec in study.defenses
            if spec.name not in options.defense and spec.label not in options.defense
            for name in (spec.name, spec.label)
        }
        settings = {
            key: value
            for key, value in study.set.items()
            if key.removeprefix("defense.").rpartition(".")[0] not in replaced_names
        }
        study = study.model_copy(update={"set": settings})
    return options.build_study(study)


def _exclude_later_defenses(study: Study, stored: Baseline) -> Study:
    """Expand the defense `all` without the built-in defenses that were added after `stored` was written."""
    if all(spec.name != "all" for spec in study.defenses):
        return study
    defenses, stored_names = (
        Plugins(study.plugins).defenses,
        {each.model.partition("[")[0] for each in stored.cells.values()},
    )
    names = [name for name in defenses.list_names() if name in stored_names or not is_built_in(defenses[name])]
    specs = [
        spec.model_copy(update={"name": name})
        for spec in study.defenses
        for name in (names if spec.name == "all" else [spec.name])
    ]
    return study.model_copy(update={"defenses": specs})


def _build_new_study(options: RunOptions, required_labels: Collection[str]) -> Study:
    """Return the study of `options`. If they select no attack, it runs the attacks in `required_labels`."""
    if not (options.attack or options.study):
        attack_names = [label for label in required_labels if label not in (WORST, Clean.name)]
        options = options.model_copy(update={"attack": attack_names})
    return options.build_study()


def _require_baseline_seeds(study: Study) -> Study:
    """Return `study` with enough seeds to estimate the standard deviation of its retrained models."""
    if study.defenses and "seeds" not in study.model_fields_set:
        return study.model_copy(update={"seeds": _DEFAULT_BASELINE_SEEDS})
    if study.defenses and len(study.seeds) < _MIN_BASELINE_SEED_COUNT:
        raise InputError(
            f"--seed has {len(study.seeds)} values, but a retrained model's tolerance comes from its standard "
            "deviation over seeds; give at least three"
        )
    return study


def _run_without_cache(
    study: Study, options: RunOptions, required_labels: Collection[str]
) -> tuple[RunConfig, Results]:
    """Run `study` in a temporary workspace. Raise InputError first if it has no attack for one of `required_labels`."""
    with tempfile.TemporaryDirectory() as directory:
        config = resolve_run_config(study, options.model_copy(update={"out": Path(directory)}))
        labels = set().union(*_list_labels(config).values())
        for label in required_labels:
            if label not in labels:
                raise make_unknown_name_error("attack in --at-least:", label, labels)
        results = execute_run(config, inlines_tracebacks=True)
    for job, reason in results.failures.items():
        log.error("%s: %s", job, reason)
    return config, results


def _list_labels(config: RunConfig) -> dict[Threat, set[str]]:
    """Return the names that `--at-least` accepts under each threat."""
    labels = {threat: {WORST} for threat in config.threats}
    for attack in config.attacks:
        for threat in attack.threats:
            labels[threat].add(attack.plugin.label)
            if attack.plugin.role_traits.is_corruption:
                labels[threat].add(MEAN_LABEL)
    return labels


def _check_new_entries(previous: dict[str, BaselineEntry], entries: dict[str, BaselineEntry]) -> Iterator[CheckResult]:
    """Yield a result for each of `entries`. A baseline accepts any accuracy, but no unreliable one."""
    for name, entry in entries.items():
        expected = previous[name].mean if name in previous else None
        detail = format_warnings(entry.doubts) if entry.doubts else ""
        yield CheckResult(name, not entry.doubts, expected, entry.mean, detail)
