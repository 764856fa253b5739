"""Builds an external model from its specification and loads its weights."""
