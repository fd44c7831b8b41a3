"""Operators that go through the dot-product unit."""
