"""The arguments and flags that commands share. Give each flag the default None, or False."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ScenarioName = Annotated[
    str, Argument(metavar="SCENARIO", help="A YAML or JSON file, or a name from `pdsim list`.")
]
Overrides = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a key, as in decode.tp_size=2, or ranks=3 for an all-reduce. Repeatable.",
    ),
]
Seed = Annotated[
    int | None,
    Option("--seed", metavar="N", min=0, help="Use this random seed in place of the scenario's."),
]
Out = Annotated[Path | None, Option("--out", metavar="DIR", help="Store the result in a folder.")]
Json = Annotated[bool, Option("--json", help="Print the result alone, as JSON.")]
Trace = Annotated[
    str | None, Option("--trace", metavar="FILE", help="Replay a trace in place of the workload.")
]
Backend = Annotated[str, Option("--backend", metavar="NAME", help="sim, cpu, gpu, sglang or vllm.")]
Transport = Annotated[
    str | None,
    Option(
        "--transport", metavar="NAME", help="The library that moves KV. `pdsim doctor` lists them."
    ),
]
Timeout = Annotated[
    float | None,
    Option("--timeout", metavar="SECONDS", min=0, help="Wall time allowed to real processes."),
]
Jobs = Annotated[
    int | None, Option("--jobs", metavar="N", min=1, help="Work in N processes at once.")
]
Cluster = Annotated[
    str | None,
    Option("--cluster", metavar="ADDRESS", help="Work on this Dask scheduler's workers."),
]
SglangPython = Annotated[
    str | None,
    Option("--sglang-python", metavar="PATH", help="The same as --engine-python, for SGLang."),
]
EnginePython = Annotated[
    str | None,
    Option("--engine-python", metavar="PATH", help="The Python that has the engine installed."),
]
EnginePath = Annotated[
    str | None,
    Option(
        "--engine-path",
        metavar="DIR",
        help="Import the engine from this folder, such as a checkout of your branch.",
    ),
]
Kernels = Annotated[
    str | None,
    Option("--kernels", metavar="DIR", help="Use the kernels of this FlashInfer include tree."),
]
