"""The device "fakelowp"."""
