"""Runs in an engine's own environment, whichever engine that is."""
