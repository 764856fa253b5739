"""Builds the tables and figures of the results that are not an accuracy under one attack and one threat."""

from statistics import fmean

from epsbench.analysis.corruptions import estimate_corruption_accuracy, list_corruption_scores
from epsbench.analysis.grouping import BenchmarkResults
from epsbench.analysis.radii import compute_certified_accuracy, compute_mean_certified_radius
from epsbench.analysis.statistics import Estimate
from epsbench.analysis.unions import ModelUnion
from epsbench.core.corruptions import SCORED_TYPES, SEVERITIES, UNSCORED_TYPES
from epsbench.core.threats import format_radius
from epsbench.reporting.figure_format import Figure
from epsbench.reporting.figure_panels import Plot, Series
from epsbench.reporting.figures import describe_omitted_models
from epsbench.reporting.table_format import MISSING_VALUE, Table, format_estimate

_CURVE_POINT_COUNT = 100
_MAX_CURVE_MODELS = 9


def build_union_tables(unions: list[ModelUnion]) -> list[Table]:
    """Return one table for each set of test images and threats."""
    tables: dict[tuple[object, ...], Table] = {}
    for union in unions:
        image_count = len(union.seeds[0].image_indices)
        table = tables.setdefault(
            (union.data, union.threats, image_count),
            Table(
                f"Union of threats on {union.data.name}",
                ["model", *map(str, union.threats), "union"],
                caption=f"Worst-case accuracy in percent on the same {image_count:,} images. "
                "An image counts in the union only if it is robust under every threat.",
            ),
        )
        row, all_flags = [union.name], []
        for threat in union.threats:
            flags = list(dict.fromkeys(flag for seed in union.seeds for flag in seed.members[threat].worst_case_flags))
            row.append(table.add_footnotes(format_estimate(union.estimate_accuracy(threat), has_interval=False), flags))
            all_flags += [flag for flag in flags if flag.is_unreliable and flag not in all_flags]
        table.rows.append([*row, table.add_footnotes(format_estimate(union.estimate_accuracy()), all_flags)])
    return list(tables.values())


def build_corruption_summary(benchmark: BenchmarkResults) -> Table:
    table = Table(
        "Common corruptions",
        ["model", "mean", *(f"severity {severity}" for severity in SEVERITIES), "mCE", "images"],
        caption="Mean accuracy in percent over corruption types and severities. It is not part of the worst case. "
        "mCE is the error relative to AlexNet's, in percent, and is defined only for ImageNet.",
    )
    for model in benchmark.models:
        if not (scores := list_corruption_scores(model)):
            continue
        estimate, flags = estimate_corruption_accuracy(scores)
        cells = [pair for score in scores for pair in score.evaluations.items() if pair[0][0] in SCORED_TYPES]
        table.rows.append(
            [
                model.name,
                table.add_footnotes(format_estimate(estimate, has_interval=False), flags),
                *(_format_mean([each.accuracy() for cell, each in cells if cell[1] == level]) for level in SEVERITIES),
                _format_mean([score.mce for score in scores if score.mce is not None]),
                f"{scores[0].image_count:,}",
            ]
        )
    return table


def build_corruption_tables(benchmark: BenchmarkResults) -> list[Table]:
    """Return a table of types and severities for each model."""
    tables = []
    for model in benchmark.models:
        cells = [pair for score in list_corruption_scores(model) for pair in score.evaluations.items()]
        table = Table(f"Corruptions of {model.name}", ["type", *map(str, SEVERITIES), "mean"])
        table.caption = "Accuracy in percent at each severity."
        for name in (*SCORED_TYPES, *UNSCORED_TYPES):
            columns = [[each.accuracy() for cell, each in cells if cell == (name, level)] for level in SEVERITIES]
            if accuracies := [accuracy for column in columns for accuracy in column]:
                label = name if name in SCORED_TYPES else f"{name} (not scored)"
                table.rows.append([label, *map(_format_mean, columns), _format_mean(accuracies)])
        tables.append(table)
    return tables


def _format_mean(fractions: list[float]) -> str:
    return f"{100 * fmean(fractions):.1f}" if fractions else MISSING_VALUE


def build_certificate_table(benchmark: BenchmarkResults, label: str) -> Table:
    radii = sorted({benchmark.threat.eps * step / 2 for step in range(4)})
    table = Table(
        f"Certified accuracy ({label})",
        ["model", *map(format_radius, radii), "mean radius", "images"],
        caption="A lower bound in percent on the accuracy of the smoothed model within each L2 radius. An abstention "
        "counts as wrong. Attacks give an upper bound for the model without smoothing, so the two are never combined.",
    )
    for model in benchmark.models:
        if evaluations := [evaluation for _, evaluation in model.find_evaluations(label)]:
            accuracies = ([compute_certified_accuracy(each, float(radius)) for each in evaluations] for radius in radii)
            table.rows.append(
                [
                    table.add_footnotes(model.name, model.collect_flags(label)),
                    *(format_estimate(Estimate(values, evaluations[0].n), has_interval=False) for values in accuracies),
                    f"{fmean(map(compute_mean_certified_radius, evaluations)):.3f}",
                    f"{evaluations[0].n:,}",
                ]
            )
    return table


def build_certificate_figure(benchmark: BenchmarkResults, label: str) -> Figure:
    """Return one panel per model, with its certified curve beside the curve of any sweep."""
    plots = []
    models = [model for model in benchmark.models if model.find_evaluations(label)]
    for model in models[:_MAX_CURVE_MODELS]:
        evaluations = [evaluation for _, evaluation in model.find_evaluations(label)]
        max_radius = max(benchmark.threat.radius, *(max(each.outcome.certified_radii or [0]) for each in evaluations))
        radii = [1.05 * max_radius * step / _CURVE_POINT_COUNT for step in range(_CURVE_POINT_COUNT + 1)]
        certified = [100 * fmean(compute_certified_accuracy(each, radius) for each in evaluations) for radius in radii]
        series = [Series("certified, smoothed model", radii, certified, style_index=0)]
        for sweep_label in benchmark.list_labels("sweep"):
            if curve := model.estimate_curve(sweep_label):
                accuracies = [100 * estimate.mean for estimate in curve.values()]
                series.append(
                    Series(f"{sweep_label}, base model", list(map(float, curve)), accuracies, style_index=len(series))
                )
        plots.append(Plot(f"Accuracy (%) of {model.name}", "L2 radius", series, marker_at=benchmark.threat.radius))
    caption = describe_omitted_models(len(models), _MAX_CURVE_MODELS)
    if any(model.seeds[1:] for model in models):
        caption += "A line is the mean over seeds. "
    caption += "The vertical line is the threat's radius."
    return Figure(f"Certified and empirical accuracy ({label})", plots, panel_size=(4.4, 3.2), caption=caption)


def build_targeted_table(benchmark: BenchmarkResults) -> Table:
    labels = benchmark.list_labels("targeted")
    table = Table(
        "Targeted attacks",
        ["model", *labels],
        caption="Success rate in percent: the share of the images that are classified as their target, with 95% "
        "intervals. An image whose true class is the target is not counted.",
    )
    for model in benchmark.models if labels else ():
        row = [model.name]
        for label in labels:
            outcomes = [evaluation.outcome for _, evaluation in model.find_evaluations(label)]
            rates = [rate for outcome in outcomes if (rate := outcome.success_rate) is not None]
            image_count = sum(hit is not None for hit in outcomes[0].target_hits or ()) if rates else 0
            estimate = Estimate(rates, image_count) if rates else None
            row.append(table.add_footnotes(format_estimate(estimate), model.collect_flags(label)))
        table.rows.append(row)
    return table
