"""On a plain install, a command that needs more says what to install."""

import json
import subprocess
import sys

COMMANDS = [
    "run toy --backend cpu",
    "run toy --backend gpu",
    "run lamport --backend gpu",
    "fuzz toy --backend cpu",
    "fuzz toy --cluster tcp://127.0.0.1:0",
    "calibrate",
    "calibrate --backend cpu",
    "validate toy",
    "serve toy",
]

# In a process of its own, since this one may have imported them.
PROGRAM = """
import contextlib, io, json, sys
extras = "torch zmq safetensors mooncake cuda nccl aiohttp prometheus_client distributed"
sys.modules.update(dict.fromkeys(extras.split()))
from pdsim.cli.main import main
for command in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            main(command.split())
        except SystemExit as ended:
            print(json.dumps([ended.code, errors.getvalue()]))
"""


def test_each_command_names_its_extra(tmp_path):
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM, *COMMANDS], cwd=tmp_path)
    for command, line in zip(COMMANDS, lines.splitlines(), strict=True):
        status, message = json.loads(line)
        assert status == 2 and "pip install 'pdsim-testbed[" in message, f"{command}: {message}"
    assert not list(tmp_path.iterdir())
