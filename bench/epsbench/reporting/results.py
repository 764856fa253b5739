"""The return type of the Python API."""

import io
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from epsbench.analysis.results import RunResults
from epsbench.core.errors import InputError
from epsbench.core.records import Evaluation, get_file_name
from epsbench.reporting.terminal import list_summary_tables, make_plain_console, print_results


@dataclass(frozen=True, repr=False)
class Results(RunResults):
    """The results of a run and the path of its report. Its `repr` is the tables that `bench run` prints."""

    report: Path | None = None
    loaded_examples: dict[str, np.ndarray] = field(default_factory=dict)
    """The images of each file of examples that is no longer on disk, by its name."""

    def get_examples(self, attack: str | None = None, model: str | None = None, norm: str | None = None) -> np.ndarray:
        """Return the adversarial images of one evaluation, in the order of its test images.

        An argument may be omitted if the others leave one evaluation. Raise InputError unless exactly one matches.
        """
        paths = {path.name: path for path in self.examples}
        names = [
            name
            for record in self.records
            if isinstance(record, Evaluation)
            and (name := Path(get_file_name(record)).with_suffix(".npz").name) in {*paths, *self.loaded_examples}
            and (attack or record.label, model or record.model.name, norm or record.threat.norm)
            == (record.label, record.model.name, record.threat.norm)
        ]
        if len(names) != 1:
            raise InputError(
                f"{len(names)} sets of examples match attack={attack!r}, model={model!r} and norm={norm!r}. "
                "They are kept with return_examples=True in evaluate, or save_examples=True in run"
            )
        return self.loaded_examples[names[0]] if self.loaded_examples else read_example_images(paths[names[0]])

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"report": str(self.report) if self.report else None}

    def __repr__(self) -> str:
        print_results(self, make_plain_console(buffer := io.StringIO()))
        return buffer.getvalue().strip("\n")

    def _repr_html_(self) -> str:
        """Return the tables as HTML, which a notebook shows."""
        messages = [f"<p>Failed: {escape(job)}: {escape(reason)}</p>" for job, reason in self.failures.items()]
        return "\n".join([*messages, *(table.render_html() for table in list_summary_tables(self))])


def read_example_images(path: Path) -> np.ndarray:
    with np.load(path) as arrays:
        return arrays["x_test"]
