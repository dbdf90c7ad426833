"""Fits a hardware profile to timings of real forward passes, transports and collectives."""
