"""Formats, dot-product units and profiles: frozen records that compute nothing."""
