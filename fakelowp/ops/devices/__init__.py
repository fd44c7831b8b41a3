"""Devices' own definitions of operators, which profiles name."""
