"""Matrix products, and the devices' matrix units."""
