"""Computes everything that reports show from records alone. This package neither renders nor imports torch."""
