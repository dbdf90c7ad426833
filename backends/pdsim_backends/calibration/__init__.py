"""Microbenchmarks of the real executor, host loop, transports and collectives."""
