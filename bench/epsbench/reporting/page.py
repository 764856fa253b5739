"""A Markdown page and the figures that it links to."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from epsbench.core.files import write_text
from epsbench.reporting.figure_files import save_figures
from epsbench.reporting.figure_format import FIGURE_SUFFIXES, Figure
from epsbench.reporting.table_format import Table, escape_markdown


@dataclass
class Page:
    """Collects Markdown blocks. The `add_` methods escape their text, and skip empty lists, tables and figures."""

    blocks: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)

    def add_heading(self, level: int, text: str) -> None:
        self.blocks.append(f"{'#' * level} {escape_markdown(text)}")

    def add_paragraph(self, text: str) -> None:
        self.blocks.append(escape_markdown(text))

    def add_list(self, items: list[str]) -> None:
        if items:
            self.blocks.append("\n".join(f"- {escape_markdown(item)}" for item in items))

    def add_code_block(self, lines: list[str]) -> None:
        body = "\n".join(lines)
        fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", body))])
        self.blocks.append(f"{fence}\n{body}\n{fence}")

    def add_table(self, table: Table, heading_level: int = 3) -> None:
        if table.rows:
            self.add_heading(heading_level, table.title)
            self.blocks.append(table.render_markdown())

    def add_figure(self, figure: Figure, *, has_heading: bool = True) -> None:
        if figure.panels:
            if has_heading:
                self.add_heading(3, figure.title)
            self.blocks.append(f"![{escape_markdown(figure.title)}]({figure.relative_path})")
            pdf_link = f"[PDF]({Path(figure.relative_path).with_suffix('.pdf').as_posix()})"
            self.blocks.append(f"{escape_markdown(figure.caption)} {pdf_link}".lstrip())
            self.figures.append(figure)

    def add_links(self, introduction: str, targets: dict[str, str]) -> None:
        """Add a paragraph that links each text of `targets` to its file."""
        links = (f"[{escape_markdown(text)}]({file_name})" for text, file_name in targets.items())
        self.blocks.append(f"{escape_markdown(introduction)} {', '.join(links)}.")

    def render_markdown(self) -> str:
        return "\n\n".join(self.blocks) + "\n"

    def list_figure_paths(self, directory: Path) -> list[Path]:
        return [
            (directory / each.relative_path).with_suffix(suffix) for each in self.figures for suffix in FIGURE_SUFFIXES
        ]

    def find_missing_figures(self, directory: Path) -> dict[Path, Figure]:
        """Return the figures that lack a file in `directory`, by the path of their PNG file."""
        return {
            directory / figure.relative_path: figure
            for figure in self.figures
            if not all((directory / figure.relative_path).with_suffix(suffix).exists() for suffix in FIGURE_SUFFIXES)
        }

    def save(self, path: Path) -> None:
        save_figures(self.find_missing_figures(path.parent))
        write_text(path, self.render_markdown())
