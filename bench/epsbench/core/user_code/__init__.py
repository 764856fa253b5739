"""Imports the user's code, and hashes that code and the files that it reads."""
