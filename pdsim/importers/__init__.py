"""Reads files that other programs wrote: traces, launch files and benchmark results."""
