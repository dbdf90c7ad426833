import re
from pathlib import Path

import yaml

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
EXPECTED = yaml.safe_load((HERE / "expected.yaml").read_text())
BUNDLED_CASES = sorted(path.stem for path in (ROOT / "scenarios/counterexamples").glob("*.yaml"))


def counterexample(name):
    if f"{name}-case" in BUNDLED_CASES:
        return ROOT / f"scenarios/counterexamples/{name}-case.yaml"
    return HERE / "counterexamples" / f"{name}.yaml"


def is_incident(name, finding):
    verdict, mechanism = EXPECTED[name]
    return bool(
        finding and finding.verdict == verdict and re.fullmatch(mechanism, finding.mechanism)
    )
