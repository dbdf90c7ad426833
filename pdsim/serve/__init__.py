"""Simulated workers behind HTTP."""
