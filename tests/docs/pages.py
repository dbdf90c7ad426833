"""Reads a page of the manual as the steps that a reader would take, in order.

A code block whose first line is `# name.ext` is that file, and `# name.ext, continued` adds to it.
Each line of an `sh` block is a command. It must end with status 0, or as its comment says in
`# exits with N`, and print any verdict that the comment names. Other blocks are only for reading.
"""

import re
from dataclasses import dataclass
from typing import get_args

from pdsim.core.findings import Verdict

# The test's own environment stands in for what these set up.
SETUP = re.compile(r"(git|cd|make|sudo|source|\.|\S*pip|\S*python3? -m (venv|pip)) ")
# A block is left out from the first line that matches, since the rest may use what that one makes.
LEFT_OUT = {
    "says so": r"# needs ",
    "a GPU": r"--backend gpu|pdsim (calibrate|validate) ",
    "SGLang": r"--backend sglang|pdsim (confirm|differ) |^\S*python3? -m sglang",
}


@dataclass
class File:
    name: str
    text: str
    is_continued: bool


@dataclass
class Command:
    line: str
    status: int = 0
    verdict: str | None = None


def steps_of(page, left_out=LEFT_OUT):
    steps = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if named := re.match(r"# ([\w-]+\.\w+)(, continued)?\n", text):
            steps.append(File(named[1], text, bool(named[2])))
        elif language == "sh":
            steps += commands_of(text, left_out)
    return steps


def commands_of(block, left_out):
    for line in block.replace("\\\n", "").splitlines():
        if not line or SETUP.match(line):
            continue
        if any(re.search(pattern, line) for pattern in left_out.values()):
            return
        comment = line.partition(" # ")[2]
        status = re.match(r"exits with (\d+)", comment)
        verdicts = (word for word in re.findall(r"\w+", comment) if word in get_args(Verdict))
        yield Command(line, int(status[1]) if status else 0, next(verdicts, None))
