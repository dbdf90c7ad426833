"""A model as a list of layers, and how it is read from a checkpoint's JSON files."""
