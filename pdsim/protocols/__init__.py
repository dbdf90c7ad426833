"""Lamport, barrier, ring and window protocols, and the all-reduce choice."""
