"""Runs in vLLM's environment: every engine of a deployment in one process, on one clock."""
