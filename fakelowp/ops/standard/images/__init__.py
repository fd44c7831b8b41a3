"""Pooling, resizing and sampling."""
