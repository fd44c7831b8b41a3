"""Facts about one call of an ATen operator, whatever it is lowered to."""
