"""The result of one check, and the conversion of a check's exceptions to a result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from epsbench.core.seeding import fork_seeded_rng
from epsbench.runtime.fallback import describe_failure


@dataclass(frozen=True)
class DoctorResult:
    """The field names are the keys of `bench doctor --json`."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    """The cause of a failure, or the reason for a skip."""
    images_per_second: float | None = None
    speedup: float | None = None
    """The speed relative to the reference backend, or to an eager training step."""

    def format_line(self) -> str:
        speed = "" if self.images_per_second is None else f"{self.images_per_second:>9,.0f} images/s"
        speedup = "" if self.speedup is None else f"  {self.speedup:.2f}x"
        status = self.status.upper() if self.status == "failed" else self.status
        return f"{status:8} {self.name:44} {speed}{speedup}{self.detail}".rstrip()


def run_check(name: str, check: Callable[[], tuple[float, float | None]]) -> DoctorResult:
    """Run `check`, which raises if it fails, and otherwise returns its images per second and its speedup."""
    try:
        with fork_seeded_rng("doctor", name):
            images_per_second, speedup = check()
    except Exception as error:
        return DoctorResult(name, "failed", describe_failure(error))
    return DoctorResult(name, "passed", images_per_second=images_per_second, speedup=speedup)
