"""Holding the simulator's findings, and its models of SGLang, against SGLang itself."""
