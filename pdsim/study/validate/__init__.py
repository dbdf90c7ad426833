"""Compares a simulated run's latency with real runs of the same requests."""
