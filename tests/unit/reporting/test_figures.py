"""Tests what figures show, and that their text is legible."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from matplotlib import rc_context
from PIL import Image

import epsbench
from epsbench import Results
from epsbench.core.records import Cost, Training
from epsbench.reporting import figure_format
from epsbench.reporting.figure_files import save_figures, save_figures_in_parallel
from epsbench.reporting.figure_format import Figure
from epsbench.reporting.figure_panels import Plot, Series
from epsbench.reporting.figures import build_iteration_figure, build_training_figures, build_transfer_figure
from epsbench.reporting.leaderboard import build_leaderboard_page
from epsbench.reporting.ranking_figure import build_ranking_figure
from support import read_tree, run_quietly
from synthetic_records import make_evaluation, make_model_records, make_trained_cifar_records


def draw_canvas(figure):
    with rc_context(figure_format._RC_PARAMS):
        canvas = figure._draw_canvas()
        canvas.draw_without_rendering()
    return canvas


def has_overlap(texts):
    boxes = [text.get_window_extent() for text in texts]
    return any(first.overlaps(second) for first, second in combinations(boxes, 2))


def build_figure_of_models(seconds_and_robust_counts):
    records = []
    for index, (seconds, robust_count) in enumerate(seconds_and_robust_counts):
        for record in make_trained_cifar_records(f"model-{index}", {"race": robust_count}):
            if isinstance(record, Training):
                history = [record.history[0].model_copy(update={"cost": Cost(seconds=seconds)})]
                record = record.model_copy(update={"history": history})
            records.append(record)
    return build_ranking_figure(Results(records).rankings[0])


def test_iteration_curve_matches_accuracies_of_shorter_attacks(robust_model, digits):
    def run_attack(steps):
        settings = {"ssds-p.steps": steps, "ssds-p.alpha0": 0.05}
        return epsbench.evaluate(robust_model, digits.images, digits.labels, eps=0.3, attack="ssds-p", set=settings)

    (curve,) = build_iteration_figure(run_attack(3).benchmarks[0], "ssds-p[alpha0=0.05,steps=3]").panels[0].series
    assert curve.x == [1, 2, 3]
    expected = [100 * run_attack(steps).accuracy(f"ssds-p[alpha0=0.05,steps={steps}]") for steps in curve.x]
    assert curve.y == pytest.approx(expected)
    assert len(set(curve.y)) == 3


@pytest.mark.draws_figures
def test_every_kind_of_figure_renders_as_png_and_pdf_with_seed_bands():
    settings = {"recipe.train_images": 300, "attack.steps": 2, "eps-sweep.eps": "0,0.1", "eps-sweep.finals": 0}
    results = run_quietly(
        defense="ssds-alt,fast", attack="pgd,transfer,eps-sweep", seed="0,1", epochs=2, n=10, set=settings
    )
    (ranking,) = results.rankings
    build_leaderboard_page([ranking]).save(Path("runs/leaderboard.md"))
    paths = sorted(Path("runs/figures").glob("*.png"))
    assert {"heat", "robustness", "clean", "training", "accuracy", "the", "one"} == {
        path.name.split("-")[0] for path in paths
    }
    assert all(Image.open(path).width > 200 and path.with_suffix(".pdf").read_bytes()[:4] == b"%PDF" for path in paths)
    series = next(build_training_figures(ranking.benchmark)).panels[0].series[0]
    losses = [training.history[0].loss for training in ranking.benchmark.models[0].trainings]
    assert (series.low[0], series.y[0], series.high[0]) == pytest.approx((min(losses), sum(losses) / 2, max(losses)))


def test_small_multiples_share_their_limits_and_label_only_the_outer_axes():
    curves = [Series(f"m{index}", [1, 2], [0, index], [-5 * index, 0], [0, index]) for index in range(5)]
    panels = [Plot(curve.name, "epoch", [curve], context=curves) for curve in curves]
    all_axes = Figure("Loss", panels, columns=3)._draw_canvas().axes
    ((low, high),) = {axes.get_ylim() for axes in all_axes}
    assert low <= -20 and high >= 4
    assert [axes.yaxis.get_visible() for axes in all_axes] == [True, False, False, True, False]
    assert [axes.xaxis.get_visible() for axes in all_axes] == [False, False, True, True, True]


def test_small_multiples_keep_long_titles_and_logarithmic_ticks_apart():
    names = [f"trades[beta={index},label_smoothing=0.2,steps=10]" for index in range(8)]
    curves = [Series(name, [1, 200], [50, 30]) for name in names]
    panels = [Plot(curve.name, "iteration", [curve], log_x=True, context=curves) for curve in curves]
    canvas = draw_canvas(Figure("Accuracy", panels, 4, (1.8, 1.7)))
    assert [axes.get_title().replace("\n", "") for axes in canvas.axes] == names
    assert not has_overlap([axes.title for axes in canvas.axes])
    assert not any(axes.title.get_window_extent().overlaps(canvas.axes[0].bbox) for axes in canvas.axes[4:])
    assert not has_overlap(canvas.axes[-1].get_xticklabels())


def test_pareto_front_includes_fast_models_of_any_rank():
    figure = build_figure_of_models([*((100 + index, 150 - index) for index in range(60)), (10, 20), (5, 10), (20, 15)])
    (scatter,) = figure.panels
    assert scatter.front.x == [5, 10, 10, 100, 100, 159]
    assert scatter.front.y == pytest.approx([5, 5, 10, 10, 75, 75])
    points = [point for group in scatter.groups for point in group]
    assert len(points) == 63
    assert {point.name for point in points} == {"", *(f"model-{index}" for index in [*range(22), 60, 61])}
    assert "Of 63 models, 24 are named" in figure.caption


def test_ranking_figure_breaks_its_axis_only_at_a_large_gap():
    clustered = build_figure_of_models([(10, 0), *((20 + index, 100 + index) for index in range(7))])
    assert [len(group) for group in clustered.panels[0].groups] == [7, 1]
    assert "break" in clustered.caption
    spread = build_figure_of_models([(20 + index, 20 * index) for index in range(8)])
    assert len(spread.panels[0].groups) == 1
    assert "break" not in spread.caption


@pytest.mark.parametrize("seed", range(3))
def test_point_labels_cover_no_label_or_point(seed):
    generator = np.random.default_rng(seed)
    seconds, robust_counts = generator.choice([50, 100, 150], 20) + generator.random(20), generator.integers(55, 65, 20)
    figure = build_figure_of_models([(30, 0), *zip(seconds.tolist(), robust_counts.tolist(), strict=True)])
    canvas = draw_canvas(figure)
    for axes, group in zip(canvas.axes, figure.panels[0].groups, strict=True):
        assert {text.get_text() for text in axes.texts} == {point.name for point in group}
        assert not has_overlap(axes.texts)
        centers = axes.transData.transform([(point.x[0], point.y[0]) for point in group])
        assert not any(text.get_window_extent().count_contains(centers) for text in axes.texts)


def test_heatmap_states_how_many_models_it_omits():
    records = [
        record
        for name in map(str, range(30))
        for record in (*make_model_records(name, 50), make_evaluation(name, "transfer", 90, "transfer", source="0"))
    ]
    figure = build_transfer_figure(Results(records).benchmarks[0], "transfer")
    assert len(figure.panels[0].rows) == 24
    assert "The first 24 of 30 models" in figure.caption


@pytest.mark.draws_figures
def test_worker_processes_write_the_same_files():
    figures = [Figure("Loss", [Plot("", "epoch", [Series("", [1, 2], [0, index])])]) for index in range(4)]
    save_figures_in_parallel({Path("parallel", figure.relative_path): figure for figure in figures})
    save_figures({Path("serial", figure.relative_path): figure for figure in figures})
    parallel, serial = (sorted(read_tree(directory).values()) for directory in ("parallel", "serial"))
    assert len(parallel) == 8
    assert parallel == serial
