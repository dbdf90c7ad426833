"""Reads request traces, in whichever of the known formats their content shows."""
