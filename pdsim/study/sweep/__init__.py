"""`pdsim sweep`: the highest rate at which each layout meets the latency objectives."""
