"""Quantising operands, and products of what has been quantised."""
