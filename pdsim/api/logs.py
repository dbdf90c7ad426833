"""Starting from the logs of a hang."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pdsim.api.common import FilePath, delivering
from pdsim.core.errors import InputError
from pdsim.core.files import prepare_folder, write_atomic
from pdsim.report.store import REPORT_FILE, REPORTED_FILES, RUN_FILES, write_result

if TYPE_CHECKING:
    from pdsim.study.triage.result import Triage


def triage(
    files: FilePath | Iterable[FilePath],
    *,
    out: FilePath | None = None,
    on_done: "Callable[[Triage], None] | None" = None,
) -> "Triage":
    """Reads logs, stack dumps and metrics. A folder stands for the files under it."""
    from pdsim.importers.logs.read import read_evidence
    from pdsim.study.triage import run

    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths:
        raise InputError("name at least one log, stack dump, scrape or folder")
    if out is not None:
        prepare_folder(Path(out), REPORTED_FILES, paths)
    # An earlier report quotes the logs, and would be read as one.
    result = run.triage(read_evidence(paths, left_out=RUN_FILES))
    with delivering(result, on_done):
        if out is not None:
            from pdsim.report.html.triage import render_page

            write_result(Path(out), result)
            write_atomic(Path(out, REPORT_FILE), render_page(result))
    return result
