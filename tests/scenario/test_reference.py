"""The published schema and the reference page keep up with the code."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from pdsim.scenario.bundled import bundled_scenarios
from pdsim.scenario.document import parse, read_document
from pdsim.scenario.json_schema import json_schema
from pdsim.scenario.load import load_scenario

DOCS = Path(__file__).parents[2] / "docs"
PUBLISHED = json.loads((DOCS / "scenario.schema.json").read_text())


def test_the_published_schema_is_current():
    is_current = json.loads(json.dumps(json_schema())) == PUBLISHED
    assert is_current, "run: pdsim schema > docs/scenario.schema.json"


def test_the_schema_takes_every_bundled_scenario():
    validator = Draft202012Validator(PUBLISHED)
    for path in bundled_scenarios().values():
        validator.validate(read_document(path).data)


@pytest.mark.parametrize(
    "data",
    [
        {"decode": {"tp_sise": 2}},
        {"page_size": 0},
        {"ranks": 2},
        {"kind": "allreduce", "page_size": 1},
        {"faults": [{"kind": "abort"}]},
    ],
)
def test_the_schema_refuses_what_pdsim_refuses(data):
    assert not Draft202012Validator(PUBLISHED).is_valid(data)


def test_every_serving_key_is_in_the_reference():
    words = set(
        re.findall(r"\w+", " ".join(re.findall("`.+?`", (DOCS / "scenarios.md").read_text())))
    )
    definitions = json_schema()["$defs"]
    blocks = "Scenario Prefill Decode Router Link Timing Timeouts WorkloadKeys Scripted"
    assert {key for name in blocks.split() for key in definitions[name]["properties"]} <= words


@pytest.mark.parametrize("page", ["scenarios.md", "traces.md"])
def test_the_examples_in_the_docs_load(page):
    examples = re.findall(r"```yaml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        load_scenario(parse(example, page)[0])
