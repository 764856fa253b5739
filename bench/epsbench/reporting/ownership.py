"""Distinguishes the reports that epsbench generated from the user's files, which no command overwrites or deletes.

Reports have fixed, common names such as report.md, so they are recognized by their content.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from epsbench.core.errors import InputError
from epsbench.core.files import slugify
from epsbench.reporting.figure_format import FIGURE_SUFFIXES

# The reports of every release must match one of these. When a format changes, add a pattern and keep the others.
_SIGNATURES = [
    re.compile(pattern)
    for pattern in (
        r"# [^\n]*\n(?s:.*)\n## Provenance\n\n- [^\n]*, \d+ threads?; ",
        r"# [^\n]*\n\n## This report is incomplete\n(?s:.*)\n## Provenance\n",
        r"# [^\n]*: (diagnostics|comparisons with papers)\n\nThis page belongs to \[the report\]\(report\.md\)",
        r"# Leaderboard\n\nEntries are ranked by their per-image worst case",
        r"<!doctype html>(?s:.*)Entries are ranked by their per-image worst case",
        r"dataset,norm,eps,scale,protocol,rank,model,worst_case,low,high,",
        r"% Needs \\usepackage\{booktabs\}\.\n",
        r"## [^\n]*: (all \d+ checks passed|\d+ of \d+ checks failed)\n\n\| result \| cell \| expected % \|",
        r'<testsuites>\n  <testsuite name="([^"]*)" tests="\d+" failures="\d+"( errors="0")?>\n'
        r'    <testcase classname="\1" name="[^"]*(L∞|L[012]|train | on )',
    )
]
_FIGURE_LINK = re.compile(r"^!\[(.*)\]\((figures/([a-z0-9-]+)-[0-9a-f]{10}\.png)\)$", re.MULTILINE)


def read_generated_text(path: Path) -> str | None:
    """Return the text of `path` if it is a report that epsbench generated, and otherwise None."""
    if not path.is_file():
        return None
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return text if any(signature.match(text) for signature in _SIGNATURES) else None


def require_replaceable(paths: Iterable[Path], option: str) -> None:
    """Raise InputError if writing `paths` would destroy a user's file. `option` selects another location."""
    conflicts = [str(path) for path in paths if path.exists() and not _is_replaceable(path)]
    if conflicts:
        raise InputError(
            f"epsbench did not write {', '.join(conflicts)}, and overwrites only its own files. "
            f"Move or rename the existing files, or choose another location with {option}"
        )


def find_linked_figures(page_path: Path) -> set[Path]:
    """Return the figures that epsbench generated for the page at `page_path`. Each is named after its title."""
    links = _FIGURE_LINK.findall(read_generated_text(page_path) or "")
    paths = (page_path.parent / link for title, link, stem in links if slugify(title) == stem)
    return {path.with_suffix(suffix) for path in paths for suffix in FIGURE_SUFFIXES}


def _is_replaceable(path: Path) -> bool:
    is_empty_file = path.is_file() and path.stat().st_size == 0
    return is_empty_file or read_generated_text(path) is not None
