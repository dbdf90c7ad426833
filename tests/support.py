"""What the tests of the engine, the judge, faults and the search share."""

from textwrap import dedent, indent

import pdsim


def simulate(script=None, *overrides, literal=False, observers=(), **keys):
    """Runs the toy model at a fixed pace. `script` rows are (at_s, input, output) or mappings."""
    scenario = {"model": "toy", "timing": {"prefill_ms": 50, "decode_ms": 10}, **keys}
    if script is not None:
        names = ("at_s", "input_tokens", "output_tokens")
        rows = [
            row if isinstance(row, dict) else dict(zip(names, row, strict=True)) for row in script
        ]
        scenario["workload"] = {"script": rows}
    return pdsim.run(scenario, overrides, literal=literal, observers=observers)


class Log(list):
    """An observer that keeps every event."""

    def __call__(self, at_ns, node, event):
        self.append((at_ns, node, event))

    def of(self, kind, /, **fields):
        return [
            (at_ns, node, event)
            for at_ns, node, event in self
            if isinstance(event, kind) and all(getattr(event, k) == v for k, v in fields.items())
        ]


def with_patch(folder, source, name="Planted"):
    """Writes a patch from its nested classes, and gives the scenario's `patches` key."""
    path = folder / "planted.py"
    body = indent(dedent(source), "    ")
    path.write_text(f"from pdsim.patches import *\n\nclass {name}(Patch):\n{body}\n")
    return [f"{path}:{name}"]
