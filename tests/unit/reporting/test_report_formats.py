"""Tests the text of reports, and the escaping in each output format."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest

from epsbench import Results
from epsbench.analysis.rankings import compute_rankings
from epsbench.reporting.leaderboard import build_leaderboard_page, render_leaderboard_exports
from epsbench.reporting.report import build_report_pages
from synthetic_records import make_evaluation, make_model_records

MARKUP_NAMES = ["=SUM(A1)", "a|b_c*", "<script>alert(1)</script>", "50% & $x^2$ \\o/ #[1](x)"]


@pytest.fixture
def markup_rankings():
    records = [
        record for index, name in enumerate(MARKUP_NAMES) for record in make_model_records(name, 160 - 30 * index)
    ]
    return compute_rankings(Results(records).benchmarks)


def test_report_compares_race_and_autoattack_on_common_images():
    records = [*make_model_records("a", {1, 2, 3, 150}), make_evaluation("a", "autoattack", {3, 4, 5, 6}, n=50)]
    assert (
        "Of the 50 (model, image) pairs that both attacks ran on, "
        "2 were misclassified only under autoattack and 3 only under race."
    ) in build_report_pages(Results(records), "")["report.md"].render_markdown()


def test_model_names_are_escaped_in_markdown_csv_and_latex(markup_rankings):
    from markdown_it import MarkdownIt

    tokens = MarkdownIt("commonmark").enable("table").parse(build_leaderboard_page(markup_rankings).render_markdown())
    inline_tokens = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline_tokens for child in children} == {"text"}
    assert set(MARKUP_NAMES) <= {children[0].content for children in inline_tokens}
    exports = render_leaderboard_exports(markup_rankings)
    csv_names = [row["model"] for row in csv.DictReader(exports["leaderboard.csv"].splitlines())]
    assert csv_names == ["'=SUM(A1)", *MARKUP_NAMES[1:]]
    assert r"a\textbar{}b\_c{*}" in exports["leaderboard.tex"]
    assert r"50\% \& \$x\textasciicircum{}2\$ \textbackslash{}o/ \#{[}1{]}(x)" in exports["leaderboard.tex"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_html_leaderboard_sorts_filters_and_opens_a_models_panel(markup_rankings, tmp_path):
    script = """<script>
        const getNames = () => [...document.querySelectorAll("tbody tr")].map(row => row.cells[1].textContent);
        const orders = [getNames()];
        for (const _ of [1, 2]) { document.querySelectorAll("th button")[2].click(); orders.push(getNames()); }
        const filter = document.querySelector("[type=search]");
        filter.value = "SUM";
        filter.dispatchEvent(new Event("input", { bubbles: true }));
        document.querySelector("tbody tr:not([hidden]) button").click();
        orders.push([document.querySelectorAll(".ranking tbody tr:not([hidden])").length]);
        orders.push([document.querySelector("dialog[open] h3").textContent]);
        document.body.textContent = "ORDERS" + encodeURIComponent(JSON.stringify(orders));
    </script>"""
    html = render_leaderboard_exports(markup_rankings)["leaderboard.html"]
    assert not re.search(r"(src|href)=", html), "the page must be self-contained"
    Path("page.html").write_text(html + script, encoding="utf-8")
    command = ["chromium", "--headless", "--no-first-run", f"--user-data-dir={tmp_path}/profile"]
    command += [f"--disable-{name}" for name in ("background-networking", "component-update", "sync", "gpu", "quic")]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    command += ["--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    orders = json.loads(unquote(re.search(r"ORDERS([^<\s]+)", dom)[1]))
    assert orders == [MARKUP_NAMES, MARKUP_NAMES[::-1], MARKUP_NAMES, [1], MARKUP_NAMES[:1]]
