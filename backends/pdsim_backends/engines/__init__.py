"""Outside engines under test: what their adapters share, and a folder for each.

`inside/` folders run in the engine's own environment. Everything else runs beside the search.
"""
