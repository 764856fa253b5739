"""Builds the tables that show measured results beside a paper's published results and claims."""

from collections.abc import Iterator

from epsbench.analysis.grouping import BenchmarkResults, ModelResults
from epsbench.analysis.papers import (
    Difference,
    PublishedTable,
    ReplayTable,
    Reproduction,
    StepComparison,
    TransferTable,
    load_papers,
)
from epsbench.reporting.table_format import MISSING_VALUE, Table, format_estimate


def build_paper_tables(benchmark: BenchmarkResults) -> Iterator[Table]:
    """Yield the tables of each paper for which `benchmark` has the data set, the norm and all trained models."""
    models = {model.name: model for model in benchmark.models if model.trainings}
    for paper in load_papers():
        reproduction = Reproduction(paper, benchmark, models)
        for section in (sections := reproduction.select_tables()):
            yield _build_comparison_table(reproduction, section)
            yield _build_claims_table(reproduction, section)
        if sections and paper.transfer:
            yield _build_transfer_table(reproduction, paper.transfer)
        if sections and paper.step_comparison:
            yield _build_step_table(reproduction, paper.step_comparison)
        if sections and paper.replay:
            yield _build_replay_table(reproduction, paper.replay)


def _build_comparison_table(reproduction: Reproduction, section: PublishedTable) -> Table:
    setup_model = reproduction.models[reproduction.paper.setup_model]
    caption = (
        f"Accuracy in percent. Measured: {setup_model.scale} with "
        f"{setup_model.trainings[0].defense.settings.get('steps')} inner steps at {reproduction.benchmark.threat}. "
        f"Published: {section.published}."
    )
    if not reproduction.has_published_scale(section):
        caption += " The scale differs, so these results neither confirm nor refute the published ones."

    benchmark = reproduction.benchmark
    attacks = [attack for attack in section.attacks if benchmark.find_common_images([attack])]
    indices = benchmark.find_common_images(attacks)
    # An attack on fewer images would not be comparable with the other columns.
    added_attacks = [
        attack for attack in section.unpublished_attacks if indices <= benchmark.find_common_images([attack])
    ]
    header = [name for attack in attacks for name in (f"{attack}, measured", f"published for {section.arch}")]
    title = _format_title(reproduction, section, section.title)
    table = Table(title, ["model", *header, *added_attacks], caption=f"{caption} Measured on {len(indices):,} images.")

    def format_cell(model: ModelResults, attack: str) -> str:
        return table.add_footnotes(
            format_estimate(model.estimate_on_images(attack, indices)), model.collect_flags(attack)
        )

    for name, accuracies in section.published_accuracies.items() if indices else ():
        model, row, published = reproduction.models[name], [name], dict(zip(section.attacks, accuracies, strict=True))
        for attack in attacks:
            row += [format_cell(model, attack), f"{published[attack]:g}"]
        table.rows.append(row + [format_cell(model, attack) for attack in added_attacks])
    return table


def _format_title(reproduction: Reproduction, section: PublishedTable, title: str) -> str:
    arch = reproduction.models[reproduction.paper.setup_model].trainings[0].recipe["arch"]
    return title if arch == section.arch else f"{title}, beside our {arch}"


def _build_claims_table(reproduction: Reproduction, section: PublishedTable) -> Table:
    results = list(reproduction.evaluate_claims(section))
    caption = (
        "Accuracy differences in percentage points. Outcomes are paired tests at the 5% level, at this report's scale."
    )
    if any(result.measured and not result.measured.has_several_seeds for result in results):
        caption += " With one seed, a test compares two checkpoints, and shows nothing about the methods."
    if missing_attacks := dict.fromkeys(result.attack for result in results if result.measured is None):
        caption += f" Not measured here: {', '.join(missing_attacks)}."
    return Table(
        _format_title(reproduction, section, section.claims_title),
        header=["claim", "attack", "published", "measured", "outcome"],
        rows=[
            [
                f"{result.claim.better} beats {result.claim.worse}{result.claim.qualifier}",
                result.attack,
                MISSING_VALUE if result.published_points is None else f"{result.published_points:+.2f}",
                f"{result.measured.points:+.2f}",
                _format_outcome(result.measured),
            ]
            for result in results
            if result.measured
        ],
        caption=caption,
        text_columns=(0, 1, 4),
    )


def _build_transfer_table(reproduction: Reproduction, transfer: TransferTable) -> Table:
    table = Table(
        transfer.title,
        ["target", "source", "attack", "measured", "published"],
        caption=f"Accuracy in percent. Published: {transfer.published}.",
        text_columns=(0, 1, 2),
    )
    table.rows = [
        [target, source, label, _format_accuracy(table, reproduction.models[target], label, source), f"{accuracy:g}"]
        for label in reproduction.benchmark.list_labels("transfer")
        for target, source, accuracy in transfer.published_accuracies
    ]
    return table


def _build_step_table(reproduction: Reproduction, comparison: StepComparison) -> Table:
    table = Table(
        comparison.title, list(comparison.header), caption=f"Published: {comparison.published}.", text_columns=(4,)
    )
    table.rows = [
        [
            str(steps),
            f"{time_ratio:.1f}",
            _format_accuracy(table, baseline, attack),
            _format_accuracy(table, reproduction.models[comparison.model], attack),
            _format_outcome(difference),
        ]
        for steps, attack, baseline, time_ratio, difference in reproduction.compare_by_steps(comparison)
    ]
    return table


def _build_replay_table(reproduction: Reproduction, replay: ReplayTable) -> Table:
    table = Table(
        replay.title, ["examples", "measured"], caption=f"Accuracy in percent. Published: {replay.published}."
    )
    table.rows = [
        [label, _format_accuracy(table, reproduction.models[replay.model], label)]
        for label in reproduction.benchmark.list_labels("replay")
    ]
    return table


def _format_accuracy(table: Table, model: ModelResults, label: str, source_name: str | None = None) -> str:
    if not (estimate := model.estimate_accuracy(label, source_name)):
        return MISSING_VALUE
    text = f"{format_estimate(estimate)}, n={estimate.image_count:,}"
    return table.add_footnotes(text, model.collect_flags(label, source_name))


def _format_outcome(difference: Difference | None) -> str:
    if difference is None:
        return "not measured"
    p_value_text = "< 0.001" if difference.p_value < 0.001 else f"= {difference.p_value:.2g}"
    return f"{difference.outcome} (p {p_value_text})"
