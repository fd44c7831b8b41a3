"""Compiled graphs for single operators, and what makes running them again cheap."""
