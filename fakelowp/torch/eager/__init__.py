"""Emulation of one operator at a time: `emulate` and the device."""
