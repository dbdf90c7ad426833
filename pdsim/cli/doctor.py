"""`pdsim doctor`."""

from importlib import import_module

from pdsim.cli import options
from pdsim.cli.output import show
from pdsim.report.store import to_json
from pdsim.report.text import printable, table


def doctor(json: options.Json = False) -> None:
    """Say which backends can run here, and what others lack."""
    checks = import_module("pdsim_backends.doctor").examine()
    if json:
        show(to_json({"schema": 1, "checks": checks}))
        return
    rows = [(check.name, "ok" if check.ok else "missing", check.detail) for check in checks]
    show(printable("\n".join(table(rows, "<<<"))))
