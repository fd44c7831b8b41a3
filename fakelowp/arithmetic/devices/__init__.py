"""Facts about real devices: data only."""
