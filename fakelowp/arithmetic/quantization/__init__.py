"""Scalings and recipes, as data."""
