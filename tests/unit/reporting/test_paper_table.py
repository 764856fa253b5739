"""`bench table`, and the rule that compared columns are on common images."""

import csv
import shutil
import subprocess

import pytest

from epsbench import Results
from epsbench.reporting.tables import build_accuracy_tables
from support import get_usage_error, invoke_cli, write_file
from synthetic_records import make_evaluation, make_model_records, save_records


@pytest.fixture(autouse=True)
def records():
    """Every attack leaves the first images robust, so the first 50 are easier than all 200."""
    records = []
    for name, counts in {"β=6 & λ_1 ΩΑ": (40, 44), "plain": (30, 30)}.items():
        for seed, count in enumerate(counts):
            seed_records = [*make_model_records(name, count), make_evaluation(name, "autoattack", count, n=50)]
            records += [record.model_copy(update={"seed": seed}) for record in seed_records]
    save_records(records, "runs/records")
    return records


def print_table(*arguments):
    return invoke_cli("table", *arguments).stdout


def test_columns_are_on_common_images_with_deviations_and_the_best_in_bold():
    text = print_table("--columns", "race,autoattack")
    assert "on the same 50 test images" in text and "over 2 seeds" in text and "race (version 1)" in text
    assert "| **84.0 ± 5.7** | **84.0 ± 5.7** |" in text and "| plain | 60.0 ± 0.0 | 60.0 ± 0.0 |" in text
    rows = csv.DictReader(print_table("--columns", "clean,worst", "--format", "csv").splitlines())
    assert sorted((row["n"], row["clean"], row["worst"], row["worst std"]) for row in rows) == [
        ("200", "90.0", "15.0", "0.0"),
        ("200", "90.0", "21.0", "1.4142"),
    ]
    assert "did you mean race" in get_usage_error("table", "--columns", "rac")


def test_report_never_sets_different_images_side_by_side(records):
    full, subset = build_accuracy_tables(Results(records).benchmarks[0], has_intervals=False)
    assert full.header[1:] == ["clean (n=200)", "race (n=200)", "worst case (n=200)"]
    assert subset.rows[1][1:] == ["100.0 ± 0.0", *["60.0 ± 0.0"] * 3]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_with_greek_letters():
    body = print_table("--format", "latex")
    write_file(
        "a.tex", f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{body}\\end{{document}}"
    )
    process = subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "a.tex"], capture_output=True)
    assert process.returncode == 0, process.stdout
