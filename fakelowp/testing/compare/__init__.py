"""Comparisons of two results, and the limits within which they may differ."""
