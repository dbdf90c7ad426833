"""Runs SGLang's bench_serving once for each line of arguments, so that it is imported only once."""

import json
import runpy
import sys

import sglang.bench_serving  # noqa: F401

for line in sys.stdin:
    sys.argv[1:] = json.loads(line)
    runpy.run_module("sglang.bench_serving", run_name="__main__")
