"""Draws inputs and cases, and shrinks the ones that fail."""
