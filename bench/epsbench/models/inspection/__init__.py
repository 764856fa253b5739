"""Checks a loaded model's preprocessing and architecture against clean images."""
