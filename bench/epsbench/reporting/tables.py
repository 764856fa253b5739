"""Builds the tables of a report."""

from statistics import fmean

from epsbench.analysis.grouping import BenchmarkResults, ModelResults, compute_epoch_seconds
from epsbench.analysis.radii import compute_median_radius
from epsbench.analysis.statistics import compute_wilson_interval
from epsbench.core.manifests import get_defense_manifest
from epsbench.core.records import Evaluation, Training
from epsbench.core.threats import format_radius
from epsbench.reporting.table_format import MISSING_VALUE, Table, format_estimate, format_seconds

_ACCURACY_ROLES = (
    "clean",
    "white-box",
    "black-box",
    "replay",
    "targeted",
)  # The roles that yield one accuracy per model.
_MAX_CLASS_COLUMNS = 20
_MAX_RADIUS_COLUMNS = 9  # The table of a sweep with more radii shows every second one.


def build_accuracy_tables(benchmark: BenchmarkResults, *, has_intervals: bool = True) -> list[Table]:
    """Return a table for each number of images that an attack ran on. Its columns are all on those same images."""
    sizes: dict[str, int] = {}
    for label in benchmark.list_labels(*_ACCURACY_ROLES):
        sizes[label] = min(pairs[0][1].n for model in benchmark.models if (pairs := model.find_evaluations(label)))
    worst_size = min((model.worst_case.image_count for model in benchmark.models if model.worst_case), default=0)
    accuracy_tables = []
    for size in sorted(set(sizes.values()), reverse=True):
        labels: list[str | None] = [label for label in sizes if sizes[label] >= size]
        if size <= worst_size:
            labels.append(None)
        if benchmark.find_common_images(labels):
            accuracy_tables.append(_build_accuracy_table(benchmark, labels, has_intervals))
        else:  # Stratified subsets of different sizes need not overlap.
            accuracy_tables += [
                _build_accuracy_table(benchmark, [label], has_intervals) for label in sizes if sizes[label] == size
            ]
    return accuracy_tables


def _build_accuracy_table(benchmark: BenchmarkResults, labels: list[str | None], has_intervals: bool) -> Table:
    """A None in `labels` is the worst case."""
    indices = benchmark.find_common_images(labels)
    caption = (
        f"Accuracy in percent on the same {len(indices):,} images{', with 95% intervals' if has_intervals else ''}."
    )
    if any(len(model.seeds) > 1 for model in benchmark.models):
        caption += " With several seeds, values are the mean ± the standard deviation."
    if None in labels:
        caption += " The worst case is per image, over all attacks."
    title = "Accuracy" if len(indices) == benchmark.data.n else f"Accuracy on {len(indices):,} images"
    header = [_append_image_count(label or "worst case", len(indices)) for label in labels]
    table = Table(title, ["model", *header], caption=caption)
    for model in benchmark.models:
        row = [f"{model.name} ({len(model.seeds)} seeds)" if len(model.seeds) > 1 else model.name]
        for label in labels:
            estimate = model.estimate_on_images(label, indices)
            text = format_estimate(estimate, has_interval=has_intervals)
            if estimate and len(estimate.accuracies) < len(model.seeds):
                text += f" of {len(estimate.accuracies)} seeds"
            flags = model.collect_flags(label) if label else model.collect_worst_case_flags()
            row.append(table.add_footnotes(text, flags) if estimate else text)
        table.rows.append(row)
    return table


def _append_image_count(text: str, image_count: int) -> str:
    return f"{text} (n={image_count:,})"


def build_transfer_table(benchmark: BenchmarkResults, label: str) -> Table:
    evaluations = [evaluation for evaluation in benchmark.evaluations if evaluation.label == label]
    source_names = benchmark.list_source_names(label)
    table = Table(
        label.capitalize(),
        ["target \\ source", *source_names],
        caption=(
            f"Accuracy in percent of each target model on the {label} examples generated on each source model, "
            f"with {_describe_sample_size(evaluations)}. If the target is its own source, the attack is white-box."
        ),
    )
    table.rows = [
        [model.name]
        + [
            table.add_footnotes(
                format_estimate(model.estimate_accuracy(label, name), has_interval=False),
                model.collect_flags(label, name),
            )
            for name in source_names
        ]
        for model in benchmark.models
    ]
    return table


def build_sweep_table(benchmark: BenchmarkResults, label: str) -> Table:
    evaluations = [evaluation for evaluation in benchmark.evaluations if evaluation.label == label]
    radii = sorted({radius for evaluation in evaluations for radius in evaluation.radii})
    radii = radii[::2] if len(radii) > _MAX_RADIUS_COLUMNS else radii
    table = Table(
        f"Accuracy against ε ({label})",
        ["model", *map(format_radius, radii), "median radius"],
        caption=f"Accuracy in percent at each radius, with {_describe_sample_size(evaluations)}. "
        "The median radius is the smallest at which half of the images are misclassified.",
    )
    table.rows = [
        [table.add_footnotes(model.name, model.collect_flags(label))]
        + [format_estimate(model.estimate_accuracy(label, radius=radius), has_interval=False) for radius in radii]
        + [_format_median_radius(model, label)]
        for model in benchmark.models
    ]
    return table


def _format_median_radius(model: ModelResults, label: str) -> str:
    """Return the mean over seeds of the median minimal radius, in the units of the threat's radius."""
    evaluations = [evaluation for _, evaluation in model.find_evaluations(label)]
    medians = [radius for each in evaluations if (radius := compute_median_radius(each)) is not None]
    if not medians or len(medians) < len(evaluations):
        return "not reached" if evaluations else MISSING_VALUE
    is_8_bit = format_radius(evaluations[0].threat.eps).endswith("/255")
    return f"{255 * fmean(medians):.3g}/255" if is_8_bit else f"{fmean(medians):.3g}"


def build_distance_table(benchmark: BenchmarkResults) -> Table:
    labels = sorted({each.label for each in benchmark.evaluations if each.outcome.distances is not None})
    return Table(
        "Minimum-norm attacks",
        ["model", *labels],
        [
            [model.name, *(_format_median_radius(model, label) for label in labels)]
            for model in benchmark.models
            if labels
        ],
        caption="The median distance to a misclassified point. It is 0 for an image that is misclassified when clean.",
    )


def _describe_sample_size(evaluations: list[Evaluation]) -> str:
    image_count = min(evaluation.n for evaluation in evaluations)
    max_half_width = compute_wilson_interval(0.5, image_count)[1] - 0.5
    return f"n={image_count:,}, so 95% intervals reach ±{100 * max_half_width:.1f} points at most"


def build_class_table(benchmark: BenchmarkResults) -> Table:
    by_model = {model.name: estimates for model in benchmark.models if (estimates := model.estimate_class_accuracies())}
    labels = sorted({label for estimates in by_model.values() for label in estimates})
    labels = labels if len(labels) <= _MAX_CLASS_COLUMNS else []
    table = Table(
        "Classes",
        ["model", "worst class", *map(benchmark.get_class_name, labels)],
        caption="Worst-case accuracy in percent for each class.",
        text_columns=(0, 1),
    )
    for name, estimates in by_model.items():
        worst_label, worst = min(estimates.items(), key=lambda item: item[1].mean)
        texts = [f"{100 * estimates[label].mean:.0f}" if label in estimates else MISSING_VALUE for label in labels]
        worst_text = f"{benchmark.get_class_name(worst_label)}: {format_estimate(worst)}"
        table.rows.append([name, _append_image_count(worst_text, worst.image_count), *texts])
    return table


def build_published_table(benchmark: BenchmarkResults) -> Table:
    table = Table(
        "RobustBench's published figures",
        ["model", "clean", "published", "worst case", "published AutoAttack", "published best known", "published eps"],
        caption="Accuracy in percent. The published figures are on RobustBench's test images, at the published eps.",
    )
    for model in benchmark.models:
        if published := next((each.published for each in model.seeds[0].evaluations if each.published), None):
            clean, attacked, best, eps = (
                published.get(key, MISSING_VALUE) for key in ("clean_acc", "autoattack_acc", "external", "eps")
            )
            if "corruptions_acc" in published:
                attacked = f"{published['corruptions_acc']} under corruptions"
            worst_case = table.add_footnotes(format_estimate(model.worst_case), model.collect_worst_case_flags())
            table.rows.append(
                [model.name, format_estimate(model.estimate_accuracy("clean")), clean, worst_case, attacked, best, eps]
            )
    return table


def build_training_table(benchmark: BenchmarkResults, trainings: list[Training]) -> Table:
    """Build the table of training times. `trainings` may include a natural one that was only a transfer source."""
    natural = get_defense_manifest().natural_defense
    table = Table(
        "Training time",
        ["model", "scale", "s/epoch", f"× {natural}", "total s", "forward passes", "backward passes", "kept epoch"],
        caption="Seconds leave out validation and checkpoints. "
        f"The ratio needs a {natural} run of the same scale and hardware.",
        text_columns=(0, 1),
    )
    for model in (model for model in benchmark.models if model.trainings):
        first_training, epoch_seconds = model.trainings[0], compute_epoch_seconds(model.trainings)
        ratio = model.compute_relative_epoch_time(trainings)
        table.rows.append(
            [
                model.name,
                model.scale,
                format_seconds(epoch_seconds),
                MISSING_VALUE if ratio is None else f"{ratio:.2f}",
                format_seconds(epoch_seconds * len(first_training.history)),
                f"{first_training.cost.forward_passes:,}",
                f"{first_training.cost.backward_passes:,}",
                ", ".join(str(training.kept_epoch) for training in model.trainings),
            ]
        )
    return table


def build_attack_cost_table(benchmark: BenchmarkResults) -> Table:
    labels = benchmark.list_labels(*_ACCURACY_ROLES, "sweep", "transfer", "certificate")
    return Table(
        "Attack time",
        ["model", *labels],
        rows=[[model.name, *(_format_attack_cost(model, label) for label in labels)] for model in benchmark.models],
        caption="Seconds, then forward and backward passes. A transfer cell includes making its examples.",
    )


def _format_attack_cost(model: ModelResults, label: str) -> str:
    if not (cost := model.compute_attack_cost(label)):
        return MISSING_VALUE
    seconds, forward_passes, backward_passes = cost
    return f"{format_seconds(seconds)} s, {forward_passes:,.0f} + {backward_passes:,.0f}"


def build_model_table(benchmark: BenchmarkResults) -> Table:
    return Table(
        "Models",
        ["model", "seed", "weights SHA-256", "settings"],
        rows=[
            [
                model.name,
                str(seed.seed),
                seed.model.weights_sha256[:12],
                ", ".join(f"{key}={value}" for key, value in seed.training.defense.settings.items() if value)
                if seed.training
                else "",
            ]
            for model in benchmark.models
            for seed in model.seeds
        ],
        caption=f"The test images' SHA-256 starts with {benchmark.data.sha256[:12]}. The records hold every setting.",
        text_columns=(0, 2, 3),
    )
