"""Runs the first working implementation in a list, and logs each fallback to the next with its cause.

The level is INFO if a backend does not apply, and WARNING if it is inaccurate or raises any other exception.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from epsbench.core.errors import InputError, format_exception
from epsbench.core.seeding import fork_seeded_rng
from epsbench.runtime.agreement import DisagreementError
from epsbench.runtime.backends.base import BackendNotApplicableError, LogitsFunction

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Implementation:
    backend_name: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"backend={self.backend_name} with dtype={self.dtype}"


class FallbackFunction:
    """Maps images to logits with the first of `implementations` that `build_function` builds and that runs.

    If the last one fails too, which only a forced backend can, InputError is raised. Each call adds the name of the
    backend that ran it to `used_backends`.
    """

    def __init__(
        self,
        implementations: Sequence[Implementation],
        build_function: Callable[[Implementation], LogitsFunction],
        reference: LogitsFunction,
        used_backends: set[str],
    ) -> None:
        self._implementations = list(implementations)
        self._build_function, self._reference, self._used_backends = build_function, reference, used_backends
        self._function: LogitsFunction | None = None

    @property
    def implementation(self) -> Implementation:
        """The implementation that runs the next call. Reading it builds that implementation."""
        self._get_function()
        return self._implementations[0]

    def __call__(self, images: Tensor) -> Tensor:
        while True:
            function = self._get_function()
            try:
                logits = function(images)
            except torch.OutOfMemoryError:
                raise  # The caller retries with smaller batches.
            except Exception as error:
                if function is self._reference:
                    raise
                # If the reference model rejects `images` too, the caller is at fault, and this raises its error.
                self._reference(images.detach())
                self._fall_back(error)
            else:
                self._used_backends.add(self._implementations[0].backend_name)
                return logits

    def _get_function(self) -> LogitsFunction:
        while self._function is None:
            try:
                with fork_seeded_rng("probe"):
                    self._function = self._build_function(self._implementations[0])
            except Exception as error:
                self._fall_back(error)
        return self._function

    def _fall_back(self, error: Exception) -> None:
        failed, *remaining = self._implementations
        cause = describe_failure(error)
        if not remaining:
            raise InputError(f"cannot use backend={failed.backend_name}: {cause}") from error
        level = logging.INFO if isinstance(error, BackendNotApplicableError) else logging.WARNING
        traceback = None if isinstance(error, BackendNotApplicableError | DisagreementError) else error
        log.log(level, "falling back from %s to %s: %s", failed, remaining[0], cause, exc_info=traceback)
        self._implementations, self._function = remaining, None


def describe_failure(error: Exception) -> str:
    """Return the cause of a backend's failure on one line."""
    return str(error) if isinstance(error, BackendNotApplicableError | DisagreementError) else format_exception(error)
