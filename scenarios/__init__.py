"""Bundled scenarios and the patches that they name."""
