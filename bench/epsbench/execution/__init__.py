"""Runs a plan's jobs against a workspace: inline, in worker processes or on Slurm."""
