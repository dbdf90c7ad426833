"""The search of an outside engine, alone or as a gate between a branch and its base."""
