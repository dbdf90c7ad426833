"""Fuzzing, shrinking and exhaustive checking."""
