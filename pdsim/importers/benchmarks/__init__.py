"""Reads the results of other programs' benchmarks."""
