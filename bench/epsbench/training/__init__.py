"""The training loop that all defenses share."""
