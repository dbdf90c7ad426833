"""`pdsim serve` as a process, on free loopback ports."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager


class Served:
    def __init__(self, process):
        self.process, self.urls = process, {}
        lines = []
        while not (line := process.stderr.readline()).startswith("ready"):
            assert line, "".join(lines)
            lines.append(line)
            name, _, url = line.strip().partition(" on ")
            if url:
                self.urls[name] = url

    def stop(self, number=signal.SIGINT):
        """The exit status and the result."""
        self.process.send_signal(number)
        output, errors = self.process.communicate(timeout=60)
        assert "Traceback" not in errors, errors
        return self.process.returncode, json.loads(output)


@contextmanager
def served(*arguments):
    command = [sys.executable, "-m", "pdsim", "serve", *arguments, "--port", "0", "--json"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield Served(process)
        finally:
            process.kill()
