"""Runs a scenario on vLLM's own engine core and NIXL connector."""
