"""Holding findings, and the models of releases, against the engines themselves."""
