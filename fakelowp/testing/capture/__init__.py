"""Recordings of a real device: their files, their replay, and the fit of a MUFU table."""
