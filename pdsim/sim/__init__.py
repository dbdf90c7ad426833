"""The SimPy world."""
