"""Builds the figures of a report."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import batched
from statistics import fmean

from epsbench.analysis.grouping import BenchmarkResults, ModelResults
from epsbench.core.manifests import SnapshotHistogram, SnapshotImage, get_attack_manifest, get_defense_manifest
from epsbench.core.records import Epoch, Evaluation, Training
from epsbench.core.threats import format_radius
from epsbench.reporting.figure_format import Figure
from epsbench.reporting.figure_panels import Heatmap, ImagePanel, Plot, Series

type Curve = Iterable[tuple[float, float]]

_MAX_MODELS = 24
_MAX_OVERLAID_MODELS = 6  # With more, each model gets a panel of its own.
_MAX_STATE_FIGURES = 16
_MAX_SAMPLE_MODELS = 8


def get_style_index(benchmark: BenchmarkResults, model: ModelResults) -> int:
    """Return the index of the color of `model`, which is the same in every figure of `benchmark`."""
    return sorted(each.name for each in benchmark.models).index(model.name)


def describe_omitted_models(model_count: int, limit: int) -> str:
    """Return the caption of a figure that shows only `limit` of `model_count` models, or "" if it shows all."""
    return f"The first {limit} of {model_count:,} models are shown. " if model_count > limit else ""


def _build_curve_figure(
    benchmark: BenchmarkResults, title: str, template: Plot, list_curves: Callable[[ModelResults], Iterable[Curve]]
) -> Figure:
    """Return a figure of each model's mean curve over its seeds. `template` is a plot without series."""
    all_series = []
    for model in benchmark.models:
        values: dict[float, list[float]] = defaultdict(list)
        for x, y in (point for curve in list_curves(model) for point in curve):
            values[x].append(y)
        if columns := [values[x] for x in sorted(values)]:
            low, high = ([*map(min, columns)], [*map(max, columns)]) if max(map(len, columns)) > 1 else ([], [])
            means = [*map(fmean, columns)]
            all_series.append(Series(model.name, sorted(values), means, low, high, get_style_index(benchmark, model)))
    caption = describe_omitted_models(len(all_series), _MAX_MODELS)
    if any(each.low for each in all_series):
        caption += "A line is the mean over seeds, and its band is their range. "
    if template.marker_at is not None:
        caption += "The vertical line is the threat's radius. "
    if len(all_series) <= _MAX_OVERLAID_MODELS:
        panels = [replace(template, series=all_series)] if all_series else []
        return Figure(title, panels, panel_size=(4.6, 3.2), caption=caption.strip())
    shown, column_count = all_series[:_MAX_MODELS], 4 if len(all_series) <= 12 else 6
    panels = [replace(template, title=series.name, series=[series], context=shown) for series in shown]
    return Figure(title, panels, column_count, (1.8, 1.7), f"{caption}The gray lines are the other models.")


def build_sweep_figure(benchmark: BenchmarkResults, label: str) -> Figure:
    unit, x_label = (255, "ε × 255") if format_radius(benchmark.threat.eps).endswith("/255") else (1, "ε")

    def list_curves(model: ModelResults) -> Iterator[Curve]:
        for _, evaluation in model.find_evaluations(label):
            yield [(float(radius * unit), 100 * evaluation.accuracy(radius)) for radius in evaluation.radii]

    template = Plot("", x_label, [], marker_at=benchmark.threat.radius * unit, y_label="accuracy (%)")
    return _build_curve_figure(benchmark, f"Accuracy against ε ({label})", template, list_curves)


def build_iteration_figure(benchmark: BenchmarkResults, label: str) -> Figure:
    def list_curves(model: ModelResults) -> Iterator[Curve]:
        for _, evaluation in model.find_evaluations(label):
            # `progress[k]` counts the correct images after k iterations. The last iteration gives the accuracy.
            if counts := evaluation.outcome.progress[1:]:
                yield enumerate([*(100 * count / evaluation.n for count in counts), 100 * evaluation.accuracy()], 1)

    template = Plot("", "iteration", [], log_x=True, y_label="accuracy (%)")
    return _build_curve_figure(benchmark, f"Accuracy against the iteration of {label}", template, list_curves)


def build_training_figures(benchmark: BenchmarkResults) -> Iterator[Figure]:
    def build_figure(title: str, y_label: str, get_value: Callable[[Epoch], float | None], scale: float) -> Figure:
        def list_curves(model: ModelResults) -> Iterator[Curve]:
            for training in model.trainings:
                values = enumerate(map(get_value, training.history), 1)
                yield [(number, scale * value) for number, value in values if value is not None]

        return _build_curve_figure(benchmark, title, Plot("", "epoch", [], y_label=y_label), list_curves)

    yield build_figure("Training loss", "loss", lambda epoch: epoch.loss, 1)
    yield build_figure("Clean validation accuracy", "accuracy (%)", lambda epoch: epoch.clean, 100)
    yield build_figure("Robust validation accuracy", "accuracy (%)", lambda epoch: epoch.robust, 100)


def build_transfer_figure(benchmark: BenchmarkResults, label: str) -> Figure:
    models, sources = benchmark.models[:_MAX_MODELS], benchmark.list_source_names(label)[:_MAX_MODELS]
    estimates = [[model.estimate_accuracy(label, source) for source in sources] for model in models]
    rows = [[100 * estimate.mean if estimate else None for estimate in row] for row in estimates]
    panel = Heatmap("Accuracy (%)", "source", "target", sources, [model.name for model in models], rows)
    name_inches = 0.075 * max(map(len, [*sources, *panel.row_names]))
    size = 1.2 + name_inches + 0.32 * len(sources), 0.9 + 0.7 * name_inches + 0.24 * len(models)
    caption = describe_omitted_models(len(benchmark.models), _MAX_MODELS)
    caption += "Darker is more accurate. The colors span the 5th to the 95th percentile."
    return Figure(f"Heat map of {label}", [panel] if len(models) > 1 else [], panel_size=size, caption=caption)


def build_sample_figure(benchmark: BenchmarkResults) -> Figure:
    """Return a row for each model, with the examples of one attack in its first seed."""
    priorities = {label: index for index, label in enumerate(get_attack_manifest().sample_attacks)}
    rows = []
    for model in benchmark.models:
        if evaluations := [each for each in model.seeds[0].evaluations if each.outcome.samples]:
            evaluation = min(evaluations, key=lambda each: (priorities.get(each.label, len(priorities)), each.label))
            rows.append(list(_build_sample_panels(benchmark, model.name, evaluation)))
    rows, width = rows[:_MAX_SAMPLE_MODELS], max(map(len, rows), default=1)
    return Figure(
        "Clean image, magnified perturbation, adversarial image",
        [panel for row in rows for panel in [*row, *[ImagePanel("")] * (width - len(row))]],
        columns=width if width > 1 else min(4, math.ceil(len(rows) / 2) or 1),
        panel_size=(2.9, 1.45),
        caption=f"The first seed of up to {_MAX_SAMPLE_MODELS} models. A gray perturbation is zero.",
    )


def _build_sample_panels(benchmark: BenchmarkResults, name: str, evaluation: Evaluation) -> Iterator[ImagePanel]:
    classes = evaluation.outcome.sample_classes
    for index, png in enumerate(evaluation.outcome.samples):
        title = f"{name}, {evaluation.label}"
        if classes:
            true_name, predicted_name = (benchmark.get_class_name(each)[:18] for each in classes[index])
            title += f"\n{true_name}, predicted as {predicted_name}"
        yield ImagePanel(title, png)


def build_state_figures(benchmark: BenchmarkResults) -> list[Figure]:
    """Return the figures of each defense's metrics and snapshots in its first seed, such as multipliers."""
    figures = [
        figure
        for model in benchmark.models
        for training in model.trainings[:1]
        for figure in _build_defense_figures(
            model.name + (f", seed {training.seed}" if model.seeds[1:] else ""), training
        )
    ]
    figures = [figure for figure in figures if figure.panels]
    shown = figures[:_MAX_STATE_FIGURES]
    if omitted_count := len(figures) - len(shown):
        note = f"{omitted_count:,} more figures of defenses' states are omitted; the training records hold their data."
        shown[-1] = replace(shown[-1], caption=f"{shown[-1].caption} {note}".strip())
    return shown


def _build_defense_figures(name: str, training: Training) -> Iterator[Figure]:
    manifest, history = get_defense_manifest(), training.history
    traces = {f"mean {key}": [epoch.metrics.get(key, 0) for epoch in history] for key in history[0].metrics} | {
        key: [epoch.snapshot[key][0] for epoch in history]
        for key in manifest.snapshot_scalars
        if key in history[0].snapshot
    }
    plots = [
        Plot(title, "epoch", [Series("", list(range(1, len(history) + 1)), values)]) for title, values in traces.items()
    ]
    plots += [
        _build_histogram_plot(histogram, training)
        for histogram in manifest.snapshot_histograms
        if histogram.counts_key in history[0].snapshot
    ]
    yield Figure(f"The state of {name}", plots, columns=3 if len(plots) > 4 else 4, panel_size=(2.7, 2.1))
    yield from (_build_snapshot_figure(image, name, history) for image in manifest.snapshot_images)


def _build_histogram_plot(histogram: SnapshotHistogram, training: Training) -> Plot:
    series = []
    # The plot shows the outline of the histogram in the first, middle and last epoch.
    for index, number in enumerate(sorted({1, (len(training.history) + 1) // 2, len(training.history)})):
        snapshot = training.history[number - 1].snapshot
        counts, (upper_bound,) = snapshot[histogram.counts_key], snapshot[histogram.upper_bound_key]
        edges = [upper_bound * (bin_index + side) / len(counts) for bin_index in range(len(counts)) for side in (0, 1)]
        series.append(
            Series(
                f"epoch {number}",
                [*edges, upper_bound],
                [*(count for count in counts for _ in (0, 1)), 0],
                style_index=index,
            )
        )
    return Plot(
        histogram.title, histogram.x_label, series, marker_at=training.threat.radius if training.threat else None
    )


def _build_snapshot_figure(image: SnapshotImage, name: str, history: list[Epoch]) -> Figure:
    return Figure(
        image.title.format(model=name),
        panels=[
            ImagePanel(f"epoch {number}", rows=list(batched(values, int(epoch.snapshot[image.width_key][0]))))
            for number, epoch in enumerate(history, 1)
            if (values := epoch.snapshot.get(image.values_key))
        ],
        columns=6,
        panel_size=(1.4, 1.6),
        caption="Red is positive and blue is negative. Each panel is scaled to its own largest magnitude.",
    )
