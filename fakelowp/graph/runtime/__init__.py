"""Compiling and running nodes."""
