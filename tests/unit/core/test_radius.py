"""Radii are parsed and formatted exactly."""

from fractions import Fraction

from epsbench import Threat


def test_radii_parse_to_exact_fractions():
    assert {Threat(eps=each).eps for each in (8 / 255, "8/255", " 8 / 255", Fraction(8, 255))} == {Fraction(8, 255)}
    assert [str(Threat(eps=each)) for each in (0.031, "0.5/255", 8 / 255)] == ["L∞ 0.031", "L∞ 0.5/255", "L∞ 8/255"]
