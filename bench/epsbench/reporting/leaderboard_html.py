"""Renders the leaderboard as one self-contained HTML page, with a tab per threat and a panel per model."""

from collections import defaultdict
from typing import Any

from jinja2 import Environment, PackageLoader

from epsbench.analysis.grouping import ModelResults
from epsbench.analysis.rankings import Ranking
from epsbench.core.threats import format_radius
from epsbench.reporting.table_format import MISSING_VALUE, Table, format_estimate

_CURVE_WIDTH, _CURVE_HEIGHT = 240, 120


def render_leaderboard_html(rankings: list[Ranking], tables: list[Table], method_text: str) -> str:
    """`tables` has the table of each of `rankings`."""
    tabs = defaultdict(list)
    for ranking, table in zip(rankings, tables, strict=True):
        models = [_describe_model(model) for _, model in ranking.rows]
        tabs[f"{ranking.benchmark.data.name}, {ranking.benchmark.threat}"].append((table, models))
    templates = Environment(loader=PackageLoader("epsbench.reporting"), autoescape=True, keep_trailing_newline=True)
    return templates.get_template("leaderboard.html").render(tabs=tabs, method=method_text)


def _describe_model(model: ModelResults) -> dict[str, Any]:
    evaluations = [evaluation for seed in model.seeds for evaluation in seed.evaluations]
    labels = dict.fromkeys(each.label for each in evaluations if each.role_traits.has_one_accuracy)
    index_sets = [frozenset(indices) for label in labels for indices, _, _ in model.list_image_results(label)]
    common_images = frozenset.intersection(*index_sets)
    training = model.trainings[0] if model.trainings else None
    sweep_label = next((each.label for each in evaluations if each.role_traits.has_many_radii), None)
    return {
        "name": model.name,
        "is_reliable": model.is_reliable,
        "accuracies": [
            (
                label,
                format_estimate(estimate),
                f"{estimate.image_count:,}",
                format_estimate(model.estimate_on_images(label, common_images), has_interval=False)
                if common_images
                else MISSING_VALUE,
            )
            for label in labels
            if (estimate := model.estimate_accuracy(label))
        ],
        "common_count": f"{len(common_images):,}",
        "flags": dict.fromkeys(
            flag.text
            for flag in (
                *model.collect_worst_case_flags(),
                *(each for label in labels for each in model.collect_flags(label)),
            )
        ),
        "settings": {
            title: ", ".join(f"{key}={value}" for key, value in settings.items() if value not in (None, []))
            for title, settings in (
                (("Defense", training.defense.settings), ("Recipe", training.recipe)) if training else ()
            )
        },
        "commands": sorted({each.command for each in evaluations if each.command}),
        "curve": _describe_curve(model, sweep_label) if sweep_label else None,
    }


def _describe_curve(model: ModelResults, label: str) -> dict[str, str] | None:
    """Return the points of an SVG polyline of accuracy against the radius, and the label of its last radius."""
    curve = model.estimate_curve(label)
    if not (max_radius := max(curve)):
        return None
    points = (
        f"{_CURVE_WIDTH * float(radius / max_radius):.1f},{_CURVE_HEIGHT * (1 - each.mean):.1f}"
        for radius, each in curve.items()
    )
    return {"points": " ".join(points), "max_radius": format_radius(max_radius)}
