"""Data sets: loading, image decoding and preprocessing, and subset selection."""
