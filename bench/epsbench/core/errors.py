"""The exceptions that end a run or a job, and helpers that format their messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An option or an input file is invalid. The command exits with status 2."""


class JobError(RuntimeError):
    """One job failed for a known reason. The other jobs continue, and the command exits with status 1."""


class TimeLimitReached(Exception):
    """The run's `--time-limit` has elapsed. Completed work has been saved."""


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `valid_names`, with its closest matches. `kind` is a noun."""
    choices = sorted(valid_names)
    matches = get_close_matches(name.lower(), choices, n=2)
    hint = f"; did you mean {' or '.join(matches)}?" if matches else "."
    return InputError(f"unknown {kind} {name!r}{hint} Choose from: {', '.join(choices) or 'none'}")


def format_exception(error: BaseException) -> str:
    """Return `error` on one line. Unless it is an InputError or a JobError, prefix its type and truncate it."""
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | JobError) else f"{type(error).__name__}: {text[:500]}"
