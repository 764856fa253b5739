"""Renders rankings as Markdown, CSV, LaTeX and HTML."""

from epsbench.analysis.rankings import Ranking
from epsbench.reporting.leaderboard_html import render_leaderboard_html
from epsbench.reporting.page import Page
from epsbench.reporting.ranking_figure import build_ranking_figure
from epsbench.reporting.table_format import (
    LATEX_COMMENT,
    MISSING_VALUE,
    Table,
    format_benchmark_title,
    format_estimate,
    format_machine,
    format_seconds,
    render_csv,
)

METHOD_TEXT = (
    "Entries are ranked by their per-image worst case over all attacks. Accuracy is in percent, with 95% intervals. "
    "An entry shares the rank of the best one above it that a paired test at the 5% level cannot tell it from. "
    "An unreliable entry is shown but not ranked."
)
_CSV_HEADER = (
    "dataset norm eps scale protocol rank model worst_case low high n clean seeds seconds passes reliable flags"
)


def build_leaderboard_page(rankings: list[Ranking]) -> Page:
    page = Page()
    page.add_heading(1, "Leaderboard")
    page.add_paragraph(METHOD_TEXT)
    for ranking in rankings:
        page.add_table(build_ranking_table(ranking), heading_level=2)
        page.add_figure(build_ranking_figure(ranking), has_heading=False)
    return page


def render_leaderboard_exports(rankings: list[Ranking]) -> dict[str, str]:
    tables = [build_ranking_table(ranking) for ranking in rankings]
    return {
        "leaderboard.csv": _render_rankings_csv(rankings),
        "leaderboard.tex": LATEX_COMMENT + "".join(f"\n{table.render_latex()}\n" for table in tables),
        "leaderboard.html": render_leaderboard_html(rankings, tables, METHOD_TEXT),
    }


def _format_protocol(ranking: Ranking) -> str:
    parts = (f"{label} (version {version}) on {image_count:,}" for label, version, image_count in ranking.protocol)
    return ", ".join(parts) or "not the same for all seeds"


def build_ranking_table(ranking: Ranking) -> Table:
    table = Table(
        f"{format_benchmark_title(ranking.benchmark)}: {ranking.scale}",
        ["rank", "model", "worst case", "clean", "seeds", "training s", "training passes"],
        caption=f"Attacks: {_format_protocol(ranking)}.",
        text_columns=(1,),
    )
    if machines := {format_machine(training.machine) for _, model in ranking.rows for training in model.trainings}:
        table.caption += f" Trained on: {'; '.join(sorted(machines))}."
    if ranking.has_several_seeds:
        table.caption += " Several seeds give their mean ± standard deviation; the interval is over images."
    for rank, model in ranking.rows:
        seconds, pass_count = model.compute_training_cost()
        table.rows.append(
            [
                str(rank or MISSING_VALUE),
                model.name,
                table.add_footnotes(format_estimate(model.worst_case), model.collect_worst_case_flags()),
                format_estimate(model.estimate_accuracy("clean")),
                str(len(model.seeds)),
                MISSING_VALUE if seconds is None else format_seconds(seconds),
                MISSING_VALUE if pass_count is None else f"{pass_count:,.0f}",
            ]
        )
    if not machines:  # No model was trained, so the columns of the training are empty.
        table.header, table.rows = table.header[:5], [row[:5] for row in table.rows]
    return table


def _render_rankings_csv(rankings: list[Ranking]) -> str:
    rows: list[list[object]] = [[*_CSV_HEADER.split()]]
    for ranking in rankings:
        data, threat = ranking.benchmark.data, ranking.benchmark.threat
        common_fields = [data.name, threat.norm, threat.radius, ranking.scale, _format_protocol(ranking)]
        for rank, model in ranking.rows:
            worst_case, clean = model.worst_case, model.estimate_accuracy("clean")
            numbers = [
                *([worst_case.mean, *worst_case.interval, worst_case.image_count] if worst_case else [None] * 4),
                clean.mean if clean else None,
                len(model.seeds),
                *model.compute_training_cost(),
            ]
            rounded = [None if number is None else round(number, 6) for number in numbers]
            flags = "; ".join(flag.text for flag in model.collect_worst_case_flags())
            rows.append([*common_fields, rank, model.name, *rounded, model.is_reliable, flags])
    return render_csv(rows)
