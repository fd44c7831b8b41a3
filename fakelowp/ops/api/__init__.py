"""The functions that users call on plain arrays."""
