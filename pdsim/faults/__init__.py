"""Faults as wrappers around ports, for either world."""
