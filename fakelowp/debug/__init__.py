"""Numerics debugging: diff, tune, explain and probe."""
