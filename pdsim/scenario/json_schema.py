"""The JSON Schema of scenario files, for editors. It is derived from the types that read them."""

from typing import Any

import msgspec

from pdsim.scenario.bundled_models import BUNDLED_MODELS
from pdsim.scenario.hardware import bundled_hardware
from pdsim.scenario.protocol import PROTOCOL_KINDS
from pdsim.scenario.schema import Scenario


def json_schema() -> dict[str, Any]:
    references, definitions = msgspec.json.schema_components([Scenario, *PROTOCOL_KINDS.values()])
    keys = definitions["Scenario"]["properties"]
    keys["model"]["examples"] = list(BUNDLED_MODELS)
    keys["hardware"]["examples"] = list(bundled_hardware())
    # A branch for each kind, rather than a union, so that an editor complains of one kind only.
    choice = references[0]
    for kind, reference in zip(PROTOCOL_KINDS, references[1:], strict=True):
        test = {"properties": {"kind": {"const": kind}}, "required": ["kind"]}
        choice = {"if": test, "then": reference, "else": choice}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "pdsim scenario",
        "type": "object",
        **choice,
        "$defs": definitions,
    }
