"""Running attacks, and validating and scoring their candidates."""
