"""Adds records to the results directory, and builds the reports directory, which is a function of those records."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from epsbench.analysis.results import RunResults
from epsbench.core.errors import InputError
from epsbench.core.files import slugify, write_text
from epsbench.core.records import Record, get_file_name
from epsbench.reporting.figure_files import save_figures_in_parallel
from epsbench.reporting.leaderboard import build_leaderboard_page, render_leaderboard_exports
from epsbench.reporting.ownership import find_linked_figures, read_generated_text, require_replaceable
from epsbench.reporting.page import Page
from epsbench.reporting.published_records import (
    BASELINES_DIRECTORY,
    LEADERBOARD_COLLECTION,
    choose_record_paths,
    list_collections,
    load_collection,
    require_consistent,
)
from epsbench.reporting.redaction import redact_paths
from epsbench.reporting.report import PAGE_NAMES, REPORT_NAME, build_report_pages
from epsbench.reporting.table_format import escape_markdown

_LEADERBOARD_FILES = ("leaderboard.md", "leaderboard.csv", "leaderboard.tex", "leaderboard.html")
_FULL_REPORT_TITLE = "Full results"
_WRITER_THREAD_COUNT = 8


def publish_records(
    records: list[Record], results_directory: Path, reports_directory: Path, collection: str | None = None
) -> int:
    """Add `records` to `collection` (by default the leaderboard), and return the number of new or changed records.

    Nothing is written unless all records are valid and no file of the user's would be overwritten.
    """
    if collection is None:
        collection = LEADERBOARD_COLLECTION
    elif slugify(collection) != collection or collection in (BASELINES_DIRECTORY, "figures"):
        raise InputError(
            f"--collection {collection!r} must consist of lowercase letters, digits and hyphens, "
            f"and must not be {BASELINES_DIRECTORY!r} or 'figures'"
        )
    stored_records = load_collection(results_directory, collection)
    merged = _redact_by_file_name([stored.record for stored in stored_records])
    previous = dict(zip(merged, stored_records, strict=True))
    merged |= _redact_by_file_name(records)
    report_set = build_report_set(results_directory, {collection: list(merged.values())})
    report_set.require_replaceable(reports_directory)
    changed_paths = {
        name: choose_record_paths(record, previous.get(name), results_directory / collection)
        for name, record in merged.items()
        if name not in previous or previous[name].record != record
    }
    directories = {parent for paths in changed_paths.values() for path in paths for parent in path.parents[:2]}
    if conflicts := sorted(str(directory) for directory in directories if directory.is_file()):
        raise InputError(f"cannot store records in {', '.join(conflicts)}: a file has that name. Move or rename it")
    # Each write waits for the disk, and concurrent ones share those waits.
    with ThreadPoolExecutor(_WRITER_THREAD_COUNT) as executor:
        writes = [executor.submit(merged[name].save, path) for name, paths in changed_paths.items() for path in paths]
    for write in writes:
        write.result()
    for name, paths in changed_paths.items():
        for obsolete_path in set(previous[name].paths if name in previous else ()) - paths:
            obsolete_path.unlink()
    report_set.save(reports_directory)
    return len(changed_paths)


def _redact_by_file_name(records: list[Record]) -> dict[str, Record]:
    redacted_records: dict[str, Record] = {}
    original_names: dict[str, str] = {}
    for record in records:
        redacted = redact_paths(record)
        name = get_file_name(redacted)
        if original_names.setdefault(name, get_file_name(record)) != get_file_name(record):
            raise InputError(
                f"{original_names[name]} and {get_file_name(record)} differ only in a directory, which is not "
                "published. Use different file names in their settings"
            )
        redacted_records[name] = redacted
    return redacted_records


@dataclass
class ReportSet:
    """The Markdown `pages` and the other text files (`exports`), by their path within the reports directory."""

    pages: dict[str, Page] = field(default_factory=dict)
    exports: dict[str, str] = field(default_factory=dict)

    def require_replaceable(self, directory: Path) -> None:
        require_replaceable((directory / name for name in [*self.pages, *self.exports]), "--reports")

    def save(self, directory: Path) -> None:
        self.require_replaceable(directory)
        # Orphans are deleted first, because only the links of the old pages identify the old figures.
        for path in self._find_orphans(directory):
            path.unlink()
        save_figures_in_parallel(
            {
                path: figure
                for name, page in self.pages.items()
                for path, figure in page.find_missing_figures((directory / name).parent).items()
            }
        )
        for name, page in self.pages.items():
            page.save(directory / name)
        for name, text in self.exports.items():
            write_text(directory / name, text)

    def find_stale_files(self, directory: Path) -> list[Path]:
        """Return the outdated, missing and orphaned files. A figure need only exist, since its name has a digest."""
        texts = self.exports | {name: page.render_markdown() for name, page in self.pages.items()}
        outdated = [
            directory / name
            for name, text in texts.items()
            if not (directory / name).is_file() or (directory / name).read_bytes() != text.encode()
        ]
        missing_figures = [path for path in self._get_figure_paths(directory) if not path.exists()]
        return sorted([*outdated, *missing_figures, *self._find_orphans(directory)])

    def _get_figure_paths(self, directory: Path) -> set[Path]:
        return {path for name, page in self.pages.items() for path in page.list_figure_paths((directory / name).parent)}

    def _find_orphans(self, directory: Path) -> list[Path]:
        """Return the generated files in `directory` that the records no longer produce, figures first."""
        published = _find_published_files(directory)
        figures = {figure for path in published for figure in find_linked_figures(path) if figure.exists()}
        current = {directory / name for name in [*self.pages, *self.exports]}
        return [*sorted(figures - self._get_figure_paths(directory)), *sorted(published - current)]


def build_report_set(results_directory: Path, pending: dict[str, list[Record]]) -> ReportSet:
    """Build the reports of `results_directory`. `pending` replaces the stored records of the collections it names."""
    if not (pending or results_directory.is_dir()):
        raise InputError(f"no such directory: {results_directory}")
    report_set = ReportSet()
    for collection in sorted(list_collections(results_directory) | pending.keys()):
        records = pending.get(collection) or [
            redact_paths(stored.record) for stored in load_collection(results_directory, collection)
        ]
        # The order depends only on the records, so that the reports do not depend on the layout of their files.
        results = RunResults(sorted(records, key=lambda each: (each.model.name, each.seed, get_file_name(each))))
        require_consistent(results.records)
        if records and collection == LEADERBOARD_COLLECTION:
            report_set.pages["leaderboard.md"] = build_leaderboard_page(results.rankings)
            report_set.pages |= build_report_pages(results, _FULL_REPORT_TITLE)
            report_set.exports = render_leaderboard_exports(results.rankings)
        elif records:
            report_set.pages |= {
                f"{collection}/{name}": page for name, page in build_report_pages(results, collection).items()
            }
    return report_set


def _find_published_files(directory: Path) -> set[Path]:
    """Return the generated text files in `directory`. The title excludes workspace reports and the user's copies."""
    titles = {path: path.parent.name for path in directory.glob(f"*/{REPORT_NAME}")}
    titles[directory / REPORT_NAME] = _FULL_REPORT_TITLE
    pages = {
        path
        for path, title in titles.items()
        if (read_generated_text(path) or "").startswith(f"# {escape_markdown(title)}\n")
    }
    pages = {sibling for path in pages for name in PAGE_NAMES if read_generated_text(sibling := path.with_name(name))}
    return pages | {directory / name for name in _LEADERBOARD_FILES if read_generated_text(directory / name)}
