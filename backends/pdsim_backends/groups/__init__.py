"""Process groups: their layout, the collectives on a device, and those on the host."""
