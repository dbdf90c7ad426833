"""What docs/patches.md promises."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "patches.md").read_text()
NAMES = {name for code in re.findall(r"`([^`\n]+)`", PAGE) for name in re.findall(r"\w+", code)}
PIECES = [
    (part, name)
    for part, names in re.findall(
        r"^\| `(\w+)` \| [^|]+ \| (`.*) \|$", PAGE.partition("## What a piece")[0], re.MULTILINE
    )
    for name in re.findall(r"\w+", names)
]
