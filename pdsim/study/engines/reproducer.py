"""Writes a finding as one test file, which needs the engine and no pdsim."""

import io
import tarfile
from base64 import b85encode
from collections.abc import Iterator
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path
from textwrap import fill, indent, wrap

from pdsim.backends.engines import ENGINES
from pdsim.scenario.load import dump_scenario
from pdsim.study.engines.confirm import Confirmed

_TEMPLATE = Path(__file__).with_name("reproducer.txt")
# No execution imports these.
_LEFT_OUT = ("api", "backends", "cli", "report", "search", "serve", "study", "workers", "bundled")
_TIMELINE_LINES = 24
# The real one needs compiled libraries, and nothing that a reproducer reads is compressed.
_XOPEN = b"def xopen(file, *arguments, **options):\n    return file\n"


def reproducer(backend: str, confirmed: Confirmed) -> str:
    name = f"test_no_{confirmed.confirmation.verdict}"
    fields = {
        "ACCOUNT": _escaped(account(confirmed)),
        "ENGINE": backend,
        "TRANSPORT": confirmed.quick_transport,
        "TEST": name,
        "HARNESS": "\n".join(wrap(_harness(backend), 100, break_on_hyphens=False)),
        "SCENARIO": _escaped(dump_scenario(confirmed.scenario)),
    }
    parts = _TEMPLATE.read_text(encoding="utf-8").split("@@")
    return "".join(fields[part] if index % 2 else part for index, part in enumerate(parts))


def account(confirmed: Confirmed) -> str:
    """For a bug report."""
    confirmation, scenario = confirmed.confirmation, confirmed.scenario
    finding = confirmation.finding
    assert finding
    sides = " and ".join(
        f"{side.replicas} {role} instance{'s' * (side.replicas > 1)} at TP {side.tp_size}"
        for role, side in (("prefill", scenario.prefill), ("decode", scenario.decode))
    )
    control = f" It does not happen {confirmation.control}." if confirmation.control else ""
    moments = [
        f"{moment.at_ms or 0:11.1f} ms  {moment.actor}: {moment.what}"
        for index, moment in enumerate(finding.timeline)
        if moment.what.startswith("fault") or index >= len(finding.timeline) - _TIMELINE_LINES
    ]
    paragraphs = [
        f"{confirmation.engine} {confirmation.version}: {finding.verdict} in disaggregated serving",
        fill(f"What happens: {finding.summary}.{control}", 100),
        fill(
            f"The set-up: {sides}, on a CPU and a virtual clock, with a toy model whose tokens are "
            f"checksums of the KV that it read. It was also seen over {confirmation.transport}.",
            100,
        ),
        indent("\n".join(finding.details[-8:]), "    "),
        indent("\n".join(moments), "    "),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _escaped(text: str) -> str:
    """For triple quotes."""
    lines = (line.encode("unicode_escape").decode() for line in text.split("\n"))
    return "\n".join(lines).replace('"', '\\"')


def _harness(backend: str) -> str:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as archive:
        contents = {name: path.read_bytes() for name, path in _files(backend)}
        for name, content in sorted((contents | {"xopen.py": _XOPEN}).items()):
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return b85encode(packed.getvalue()).decode()


def _files(backend: str) -> Iterator[tuple[str, Path]]:
    """pdsim's world and judge, this engine's adapter, and SimPy with its licence."""
    ours, backends = (_folder_of(name) for name in ("pdsim", "pdsim_backends"))
    others = {*ENGINES} - {backend}
    yield "pdsim_backends/__init__.py", backends / "__init__.py"
    yield from _under(ours, "pdsim", {*_LEFT_OUT})
    yield from _under(backends / "engines", "pdsim_backends/engines", others)
    yield from _under(_folder_of("simpy"), "simpy", set())
    for file in files("simpy") or ():
        if file.name.startswith("LICENSE"):
            yield f"simpy/{file.name}", Path(file.locate())


def _folder_of(package: str) -> Path:
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent


def _under(folder: Path, name: str, left_out: set[str]) -> Iterator[tuple[str, Path]]:
    for path in folder.rglob("*"):
        inner = path.relative_to(folder)
        if path.is_file() and left_out.isdisjoint(inner.parts) and path.suffix != ".pyc":
            yield f"{name}/{inner.as_posix()}", path
