"""The base class and field types of settings, and validation errors that name the invalid key."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from epsbench.core.errors import InputError, make_unknown_name_error


def _parse_fraction(value: Any) -> Any:
    if isinstance(value, str) and "/" in value:
        try:
            return float(Fraction(value.replace(" ", "")))
        except ZeroDivisionError:
            raise ValueError("division by zero") from None
    return value


def _parse_comma_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


# Command-line settings are strings, so "2/255" is parsed as a number and "a,b" as a list.
Number = Annotated[float, BeforeValidator(_parse_fraction)]
CommaList = BeforeValidator(_parse_comma_list)
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
UnitInterval = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]


class Settings(BaseModel):
    """Immutable keyword-only settings. A field's docstring is its description in `bench list`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], scope: str = "") -> Self:
        """Return validated settings, or raise an InputError that names the invalid key, prefixed with `scope`."""
        if unknown_keys := [key for key in values if key not in cls.model_fields]:
            raise make_unknown_name_error(f"{scope} setting".strip(), unknown_keys[0], cls.model_fields)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(format_validation_error(error, scope)) from None


def format_validation_error(error: ValidationError, scope: str = "") -> str:
    """Return the first error in `error` as `scope.key: reason`."""
    details = error.errors()[0]
    key = scope + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"])
    if details["type"] == "value_error":
        reason = details["msg"].removeprefix("Value error, ")
    elif details["type"] == "extra_forbidden":
        reason = "no such key"
    elif details["type"] in ("missing", "json_invalid"):
        reason = details["msg"]
    else:
        reason = f"{details['msg']} (got {details['input']!r:.80})"
    return f"{key.lstrip('.')}: {reason}" if key else reason
