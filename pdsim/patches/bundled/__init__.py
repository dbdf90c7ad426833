"""Bundled patches: known hazards and public incidents, one to a module."""
