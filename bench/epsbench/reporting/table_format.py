"""Formats values as plain text, and tables in each output format. Each format escapes text, which may be a user's."""

import csv
import html
import io
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field

from epsbench.analysis.diagnostics import Flag
from epsbench.analysis.grouping import BenchmarkResults
from epsbench.analysis.statistics import Estimate
from epsbench.core.records import Machine

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "–": "--",
    "±": r"$\pm$",
    "×": r"$\times$",
    "∞": r"$\infty$",
    "‖": r"$\|$",
    "−": "$-$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "→": r"$\to$",
    **{letter: rf"$\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδζηθικμνξπρστυφχψω"},
    **{letter: rf"$\{unicodedata.name(letter).split()[-1].title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΥΧο", "ABEZHIKMNOPTYXo", strict=True)),  # LaTeX writes these as Latin letters.
    **{chr(ord("₀") + digit): f"$_{digit}$" for digit in range(10)},
    "ε": r"$\varepsilon$",
    "ϵ": r"$\epsilon$",
    "λ": r"$\lambda$",
    "Λ": r"$\Lambda$",
    "ς": r"$\varsigma$",
    "ℓ": r"$\ell$",
}
LATEX_COMMENT = "% Needs \\usepackage{booktabs}.\n"


def escape_markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#!])", r"\\\1", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))


def render_csv(rows: list[list[object]]) -> str:
    """Return `rows` as CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value for value in row]
        for row in rows
    )
    return buffer.getvalue()


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    caption: str = ""
    text_columns: tuple[int, ...] = (0,)  # These are left-aligned. The other columns hold numbers.
    footnote_numbers: dict[Flag, int] = field(default_factory=dict)
    bold_cells: set[tuple[int, int]] = field(default_factory=set)  # Each is the index of a row and of a column.

    def add_footnotes(self, text: str, flags: list[Flag]) -> str:
        """Register `flags` as footnotes, and return `text` with their numbers and, if applicable, "unreliable"."""
        numbers = sorted(self.footnote_numbers.setdefault(flag, len(self.footnote_numbers) + 1) for flag in flags)
        if any(flag.is_unreliable for flag in flags):
            text += " unreliable"
        return f"{text} [{','.join(map(str, numbers))}]" if numbers else text

    @property
    def footnotes(self) -> list[str]:
        return [f"[{number}] {flag.text}" for flag, number in self.footnote_numbers.items()]

    def transpose_rows(self, first_column_name: str) -> "Table":
        header, *rows = map(list, zip([first_column_name, *self.header[1:]], *self.rows, strict=True))
        return Table(self.title, header, rows, self.caption, footnote_numbers=self.footnote_numbers)

    def _format_cells(self, escape: Callable[[str], str], make_bold: Callable[[str], str]) -> list[list[str]]:
        """Return the header and the rows, escaped."""
        return [
            [
                make_bold(escape(text)) if (index, column) in self.bold_cells else escape(text)
                for column, text in enumerate(row)
            ]
            for index, row in enumerate([self.header, *self.rows], -1)
        ]

    def render_markdown(self) -> str:
        alignments = [":--" if column in self.text_columns else "--:" for column in range(len(self.header))]
        header, *rows = self._format_cells(escape_markdown, lambda text: f"**{text}**")
        grid = "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *rows])
        footnotes = "\n".join(f"- {escape_markdown(footnote)}" for footnote in self.footnotes)
        return "\n\n".join(part for part in (escape_markdown(self.caption), grid, footnotes) if part)

    def render_html(self) -> str:
        def render_row(row: list[str], tag: str) -> str:
            alignments = ("left" if column in self.text_columns else "right" for column in range(len(row)))
            cells = (
                f'<{tag} style="text-align: {side}">{html.escape(text)}</{tag}>'
                for side, text in zip(alignments, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        rows = "".join(render_row(row, "td") for row in self.rows)
        notes = "".join(
            f"<p><small>{html.escape(text)}</small></p>" for text in (self.caption, *self.footnotes) if text
        )
        table = f"<table><thead>{render_row(self.header, 'th')}</thead><tbody>{rows}</tbody></table>"
        # These classes stop a notebook from typesetting text between dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><h4>{html.escape(self.title)}</h4>{table}{notes}</div>'

    def render_latex(self) -> str:
        alignments = "".join("l" if column in self.text_columns else "r" for column in range(len(self.header)))
        cells = self._format_cells(escape_latex, lambda text: rf"{{\bfseries\boldmath {text}}}")
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        caption = escape_latex(" ".join([f"{self.title}.", self.caption, *self.footnotes]))
        return "\n".join(
            [
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{caption}}}",
                rf"\begin{{tabular}}{{{alignments}}}",
                r"\toprule",
                header,
                r"\midrule",
                *rows,
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{table}",
            ]
        )


MISSING_VALUE = "–"


def format_estimate(estimate: Estimate | None, *, has_interval: bool = True) -> str:
    """Return `estimate` in percent as "mean ± standard deviation (95% interval)". One seed has no deviation."""
    if estimate is None:
        return MISSING_VALUE
    text = f"{100 * estimate.mean:.1f}"
    if (deviation := estimate.standard_deviation) is not None:
        text += f" ± {100 * deviation:.1f}"
    low, high = estimate.interval
    return f"{text} ({100 * low:.1f}–{100 * high:.1f})" if has_interval else text


def format_seconds(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f}"
    return f"{seconds:.1f}" if seconds >= 10 else f"{seconds:.2f}"


def format_machine(machine: Machine) -> str:
    return f"{machine.device}, {machine.threads} {'threads' if machine.threads > 1 else 'thread'}"


def format_benchmark_title(benchmark: BenchmarkResults) -> str:
    return f"{benchmark.data.name}, {benchmark.threat}, {benchmark.data.n:,} test images"
