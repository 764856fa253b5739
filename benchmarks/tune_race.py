"""Compares variants of race/tuning.toml on the tuning models, none of which is in attacks.py's comparison.

A variant is a list of changes, such as "screening.0.threshold=0.4 momentum=0.5". `finals`, `caution` and `seed` can be
set too. For each model and variant, the script prints the passes and the number of missed images: those on which any
run so far has succeeded, and this one has not. A change is kept if it lowers one without raising the other.
"""

import argparse
import json
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from epsbench.core.seeding import fork_seeded_rng
from epsbench.runtime.devices import parse_device
from epsbench.runtime.optimized import optimize_model
from epsbench_attacks.race.attack import Race
from epsbench_attacks.race.engine import SearchEngine
from epsbench_attacks.race.stages import TUNING, Tuning
from reference_models import TUNING_CASES, ReferenceCase


def parse_variant(text: str) -> tuple[Tuning, dict[str, Any]]:
    """Return `TUNING` with the changes in `text`, and the values of `finals`, `caution` and `seed`."""
    options = {"finals": Race().finals, "caution": Race().caution, "seed": 0}
    fields = TUNING.model_dump(mode="json") | options
    for change in text.split():
        path, _, value = change.partition("=")
        *parents, key = path.split(".")
        table = fields
        for parent in parents:
            table = table[int(parent) if parent.isdecimal() else parent]
        table[key] = json.loads(value)
    options = {key: fields.pop(key) for key in options}
    return Tuning.parse(fields), options


def compare_variants(case: ReferenceCase, variants: list[str], runner: Any, image_count: int | None) -> None:
    batch = case.load_batch(runner, image_count)
    model = optimize_model(case.load_model(runner), batch.images[:4])
    batch, passes = batch[model.check_correct(batch.images, batch.labels)], model.state.passes
    path = runner.cache_directory / f"{case.name}-successes.json"
    known_successes = set(json.loads(path.read_text())) if path.exists() else set()
    results = []
    for variant in variants:
        tuning, options = parse_variant(variant)
        passes.forward_count = passes.backward_count = passes.gradient_step_count = 0
        with fork_seeded_rng(options["seed"]):
            engine = SearchEngine(model, batch, case.threat, Race().targets, tuning)
            engine.run_stages(options["finals"], options["caution"])
        robust = set(batch.indices.cpu().numpy()[~engine.is_adversarial].tolist())
        known_successes |= set(batch.indices.tolist()) - robust
        results.append((variant, robust, passes.forward_count + passes.backward_count, passes.gradient_step_count))
    path.write_text(json.dumps(sorted(known_successes)))
    for variant, robust, pass_count, step_count in results:
        counts = f"robust={len(robust)} missed={len(robust & known_successes)} passes={pass_count} steps={step_count}"
        print(f"{case.name}: {counts}  {variant or '(unchanged)'}", flush=True)


def main() -> None:
    cases = {case.name: case for case in TUNING_CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=["", "caution=2 finals=30", "caution=0.7"])
    parser.add_argument("--case", action="append", choices=cases, help="default: all")
    parser.add_argument("--n", type=int, help="the number of images")
    parser.add_argument("--data-dir", type=Path, default=os.environ.get("EPSBENCH_DATA_DIR", "~/.cache/epsbench"))
    parser.add_argument("--cache", type=Path, default="runs/benchmarks")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    runner = SimpleNamespace(
        cache_directory=options.cache, data_directory=options.data_dir.expanduser(), device=parse_device(options.device)
    )
    for name in options.case or cases:
        compare_variants(cases[name], options.variants, runner, options.n)


if __name__ == "__main__":
    main()
