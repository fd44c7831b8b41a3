"""Operators that move or select data."""
