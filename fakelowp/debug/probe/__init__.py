"""probe: identifies the dot-product unit of an unknown device."""
