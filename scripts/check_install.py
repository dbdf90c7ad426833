"""Installs the last commit as a user would, from a wheel and from a git URL, and tries each.

Each goes into a new environment outside the checkout, with no extra. The wheel is tried with the
newest dependencies, and with the oldest that it declares. It needs a package index.
"""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# Where each folder of the checkout is installed.
PACKAGES = {"pdsim/": "pdsim/", "backends/": "", "scenarios/": "pdsim_scenarios/"}
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")

# Each with its exit status, and some of what it prints.
COMMANDS = [
    ("list", 0, "quickstart"),
    ("init", 0, "wrote scenario.yaml"),
    ("run scenario.yaml --set workload.requests=50 --out run", 0, "verdict: ok"),
    ("run quickstart --set workload.requests=50 --perfetto trace.json", 0, "verdict: ok"),
    ("fuzz toy --examples 50 --jobs 2", 0, "ok: nothing was found"),
    (
        "fuzz metadata-slot-leak-on-waiting-queue-abort --examples 2000 --out fuzz",
        1,
        "replay: pdsim run",
    ),
    ("describe quickstart --set model=deepseek-v3", 0, "latent"),
    ("init launched.yaml --script launch.sh", 0, "wrote launched.yaml"),
    ("triage hang.log", 0, "transfer_failure"),
    ("check lamport", 0, "verdict: ok"),
    ("check mailbox --out check", 1, "replay: pdsim run"),
    ("sweep quickstart --requests 100 --seeds 1 --cost-error-percent 0 --out sweep", 0, "Best:"),
    ("doctor", 0, "missing"),
    ("run toy --backend cpu", 2, "pip install"),
    ("run toy --backend sglang", 2, "pdsim setup sglang"),
    ("calibrate", 2, "pip install"),
]

INPUTS = {
    "launch.sh": "for side in prefill decode; do\n"
    "  sglang serve --model-path qwen3-8b --disaggregation-mode $side &\ndone\n",
    "hang.log": "[2026-03-09 03:12:40 TP1] Session 192.0.2.7:16582 failed.\n",
}

LIST_FILES = """
import importlib.metadata as metadata, json
print(json.dumps([str(file) for file in metadata.files("pdsim-testbed")]))
"""


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="pdsim-install-") as scratch:
        clone, wheels = Path(scratch, "clone"), Path(scratch, "wheels")
        output("git", "clone", "--quiet", CHECKOUT, clone)
        output(sys.executable, *PIP, "wheel", "--no-deps", "--wheel-dir", wheels, clone)
        tracked = output("git", "ls-files", *PACKAGES, folder=clone).split()
        declared = tomllib.loads((clone / "pyproject.toml").read_text())["project"]["dependencies"]
        wheel = next(wheels.iterdir())
        installs = {
            "wheel": [wheel],
            "git": [f"git+{clone.as_uri()}"],
            "wheel-and-oldest": [wheel, *(each.replace(">=", "==") for each in declared)],
        }
        for name, sources in installs.items():
            folder = Path(scratch, name)
            output(sys.executable, "-m", "venv", folder / "env")
            output(folder / "env/bin/python", *PIP, "install", "--no-compile", *sources)
            check_files(folder, tracked)
            check_commands(folder)
            print(f"from {name}: {len(tracked)} files installed, {len(COMMANDS)} commands right")


def check_files(folder: Path, tracked: list[str]) -> None:
    python = folder / "env/bin/python"
    installed = set(json.loads(output(python, "-c", LIST_FILES, folder=folder)))
    wanted = {
        place + file.removeprefix(prefix)
        for file in tracked
        for prefix, place in PACKAGES.items()
        if file.startswith(prefix)
    }
    if missing := wanted - installed:
        sys.exit(f"not installed: {sorted(missing)}")
    if foreign := [f for f in installed if not f.startswith("pdsim") and Path(f).name != "pdsim"]:
        sys.exit(f"installed under another name: {sorted(foreign)}")
    output(python, "-c", "import torch", folder=folder, status=1)


def check_commands(folder: Path) -> None:
    for name, text in INPUTS.items():
        (folder / name).write_text(text)
    for command, status, text in COMMANDS:
        printed = output(folder / "env/bin/pdsim", *command.split(), folder=folder, status=status)
        if text not in printed:
            sys.exit(f"pdsim {command} did not print {text!r}:\n{printed}")


def output(*command: str | Path, folder: Path | None = None, status: int = 0) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if folder:  # an engine that is set up on this machine must not be found
        environment["XDG_CACHE_HOME"] = str(folder / "cache")
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    if done.returncode != status:
        sys.exit(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{done.stdout}")
    return done.stdout


if __name__ == "__main__":
    main()
