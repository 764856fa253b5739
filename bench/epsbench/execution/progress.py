"""Reports progress on standard error: bars with the remaining time on a terminal, and otherwise a line for each job."""

import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from epsbench.planning.jobs import Job

_MAX_JOB_BARS = 8
_MIN_LOGGED_SECONDS = 20
"""Without a terminal, a job that has run for this long logs each tenth of its progress."""


class ProgressReporter:
    """Shows the progress of `jobs`, each weighted by its estimated passes, under the heading `phase`."""

    def __init__(self, phase: str, jobs: Sequence[Job], is_quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=is_quiet, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            speed_estimate_period=600,
            redirect_stdout=False,
            disable=is_quiet or not jobs or not self._console.is_terminal,
        )
        self._phase_bar = self._bars.add_task(phase, total=sum(job.pass_count for job in jobs))
        self._job_count, self._finished_count = len(jobs), 0
        self._start_times: dict[str, float] = {}
        self._completed_fractions: dict[str, float] = {}
        self._job_bars: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def on_start(self, job: Job) -> None:
        self._start_times[job.key], self._completed_fractions[job.key] = time.monotonic(), 0.0
        if len(self._job_bars) < _MAX_JOB_BARS:
            self._job_bars[job.key] = self._bars.add_task(f"  {job.title}", total=None)

    def on_progress(self, job: Job, fraction: float) -> None:
        previous = self._completed_fractions[job.key]
        self._completed_fractions[job.key] = completed = previous + fraction
        self._bars.advance(self._phase_bar, fraction * job.pass_count)
        if job.key in self._job_bars:
            self._bars.update(self._job_bars[job.key], total=1, completed=completed)
        elapsed = time.monotonic() - self._start_times[job.key]
        has_passed_a_tenth = int(previous * 10) < int(completed * 10) < 10
        if self._bars.disable and elapsed > _MIN_LOGGED_SECONDS and has_passed_a_tenth:
            self._console.print(f"{job.title}: {completed:.0%}, about {elapsed / completed - elapsed:.0f} s left")

    def on_finish(self, job: Job, failure: str | None, has_timed_out: bool) -> None:
        self._finished_count += 1
        self._bars.advance(self._phase_bar, (1 - self._completed_fractions[job.key]) * job.pass_count)
        if job.key in self._job_bars:
            self._bars.remove_task(self._job_bars.pop(job.key))
        prefix = f"[{self._finished_count}/{self._job_count}] {job.title}"
        if failure:
            self._console.print(f"{prefix}: FAILED: {failure}")
        elif self._bars.disable and not has_timed_out:
            self._console.print(f"{prefix}: {time.monotonic() - self._start_times[job.key]:.1f} s")
