"""Renders check results as a table, as Markdown and as JUnit XML."""

import re
from xml.etree import ElementTree

from epsbench.checking.comparison import CheckResult
from epsbench.reporting.page import Page
from epsbench.reporting.table_format import MISSING_VALUE, Table


def build_table(checks: list[CheckResult], name: str) -> Table:
    failure_count = sum(not check.passed for check in checks)
    status = f"{failure_count} of {len(checks)} checks failed" if failure_count else f"all {len(checks)} checks passed"
    return Table(
        f"{name}: {status}",
        header=["result", "cell", "expected %", "found %", "detail"],
        rows=[
            [
                "pass" if check.passed else "FAIL",
                check.name,
                _format_percent(check.expected),
                _format_percent(check.found),
                check.detail,
            ]
            for check in sorted(checks, key=lambda check: check.passed)
        ],
        text_columns=(0, 1, 4),
    )


def _format_percent(fraction: float | None) -> str:
    return MISSING_VALUE if fraction is None else f"{100 * fraction:.2f}"


def render_markdown(table: Table) -> str:
    page = Page()
    page.add_table(table, heading_level=2)
    return page.render_markdown()


def render_junit(checks: list[CheckResult], name: str) -> str:
    failure_count = sum(not check.passed for check in checks)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", name=name, tests=str(len(checks)), failures=str(failure_count), errors="0"
    )
    for check in checks:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=check.name)
        if not check.passed:
            failure = ElementTree.SubElement(case, "failure", message=check.detail)
            failure.text = f"expected {_format_percent(check.expected)}%, found {_format_percent(check.found)}%"
    ElementTree.indent(root)
    # XML 1.0 cannot represent control characters, even as escapes.
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "?", ElementTree.tostring(root, "unicode")) + "\n"
