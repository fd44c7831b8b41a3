"""Importing this loaded Glow's shared library. fakelowp has nothing to load."""
