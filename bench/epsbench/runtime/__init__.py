"""Runs a frozen model: the reference model, faster backends, batching, precision and cost counting."""
