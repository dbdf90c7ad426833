"""`pdsim calibrate`: measure or read timings, fit them, and write the profile."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pdsim.core.errors import InputError
from pdsim.core.files import prepare_folder, together, write_atomic
from pdsim.core.timings import Timings
from pdsim.importers.benchmarks.served import Served, read_served
from pdsim.importers.benchmarks.timings import is_served, read_timings
from pdsim.scenario.colocated import refuse_colocated
from pdsim.scenario.hardware import Hardware, load_hardware
from pdsim.scenario.schema import Scenario
from pdsim.study.calibrate.profile import build_profile, dump_profile

PROFILE_FILE, TIMINGS_FILE = FILES = ("profile.yaml", "timings.json")

# Stands in for a calibration, which may be of another model, to size the pools while measuring.
_ROOMY = "h200-sxm"


def calibrate(
    scenario: Scenario,
    backend: str,
    transports: Sequence[str],
    files: Sequence[Path],
    out: Path,
    say: Callable[[str], None],
) -> Hardware:
    """Nothing in `out` changes until the whole profile is ready."""
    if files and transports:
        raise InputError("--from measures nothing, so it takes no --transport; drop one of them")
    if not files and backend not in ("cpu", "gpu"):
        raise InputError(f"calibration measures on cpu or gpu, not {backend!r}; set --backend")
    # A scenario may name the very profile that this is to write, which is absent or damaged.
    if Path(scenario.hardware) == (out / PROFILE_FILE).absolute():
        scenario = replace(scenario, hardware=Scenario().hardware)
    is_calibrated = load_hardware(scenario.hardware).calibration is not None
    timings, served = _read_all(files) if files else (None, [])
    if timings is None:
        refuse_colocated(scenario, "measuring pdsim's own executor")
        import_module("pdsim_backends.requirements").require_libraries(backend)
    is_refit = timings is not None and timings.backend is not None
    prepare_folder(out, FILES, [] if is_refit else list(map(str, files)))
    if timings is None:
        measure = import_module("pdsim_backends.calibration.measure").measure
        measured = replace(scenario, hardware=_ROOMY) if is_calibrated else scenario
        timings = measure(measured, backend, transports, say)
    assert isinstance(timings, Timings)
    for note in timings.notes:
        say(note)
    text = dump_profile(build_profile(scenario, timings, served, say))
    with together():
        write_atomic(out / PROFILE_FILE, text)
        write_atomic(out / TIMINGS_FILE, msgspec.json.encode(timings).decode() + "\n")
    return load_hardware(str((out / PROFILE_FILE).absolute()))


def _read_all(files: Sequence[Path]) -> tuple[Timings, list[Served]]:
    parts, served = [], []
    for file in files:
        if is_served(file):
            served += (runs := read_served(file))
            parts.append(Timings(source=f"{runs[0].tool} ({file.name})", batches=[]))
        else:
            parts.append(read_timings(file))
    if len(parts) > 1 and any(each.backend for each in parts):
        raise InputError("the timings.json of pdsim's own executor goes with no other --from")
    source = " and ".join(each.source for each in parts)
    batches = [batch for each in parts for batch in each.batches]
    return replace(parts[0], source=source, batches=batches), served
