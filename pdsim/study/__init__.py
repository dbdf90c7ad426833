"""Calibration, validation and sweeps."""
