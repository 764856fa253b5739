"""Parses and formats radii, which are stored as exact fractions."""

import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator


def parse_radius(value: Any) -> Fraction:
    """Return `value` as an exact fraction. The float 8 / 255 becomes 8/255, and 0.031 becomes 31/1000."""
    # `Fraction` expands the power of ten, which can take hours for a large exponent.
    if re.search(r"[eE][+-]?0*[1-9][\d_]{2}", str(value)):
        raise ValueError(f"the exponent of {value} is over the limit of 99")
    try:
        numerator, slash, denominator = str(value).partition("/")
        radius = Fraction(numerator) / Fraction(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{value!r} is not a number or a fraction such as 8/255") from None
    if radius < 0:
        raise ValueError(f"a radius cannot be negative (got {value})")
    simplified = radius.limit_denominator(100_000)
    return simplified if float(simplified) == float(radius) else radius


def format_radius(radius: Fraction) -> str:
    """Return `radius` as an exact decimal (0.1), else in units of 1/255 (8/255, 0.5/255), else as a fraction (1/7)."""
    for value, suffix in ((radius, ""), (radius * 255, "/255")):
        if 10**8 % value.denominator == 0:
            return f"{float(value):.12g}{suffix}"
    return str(radius)


Radius = Annotated[Fraction, PlainValidator(parse_radius), PlainSerializer(format_radius, return_type=str)]
