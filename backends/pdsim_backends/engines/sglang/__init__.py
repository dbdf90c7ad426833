"""Runs a scenario on SGLang's own schedulers.

`inside/` runs in SGLang's environment, one process a rank. Everything else runs beside the judge.
"""
