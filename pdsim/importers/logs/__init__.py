"""Reads what a hang leaves behind: logs, stack dumps and metrics, as people paste them."""
