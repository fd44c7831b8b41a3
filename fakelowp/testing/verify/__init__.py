"""verify: checks a backend against the reference."""
