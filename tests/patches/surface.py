"""What docs/patches.md promises."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "patches.md").read_text()
_ROWS = re.findall(
    r"^\| `(\w+)` \| [^|]+ \| (`.*) \|$", PAGE.partition("## What a piece")[0], re.MULTILINE
)
SIGNATURES = {
    (part, name): signature
    for part, pieces in _ROWS
    for signature, name in re.findall(r"`((?:async )?(\w+)\([^`]*\))`", pieces)
}
PIECES = list(SIGNATURES)
# A piece's arguments are no promise of attributes by those names.
_CODE = re.findall(r"`([^`\n]+)`", re.sub(r"(?m)^\| `\w+` \| [^|]+ \| `.*", "", PAGE))
NAMES = {name for code in _CODE for name in re.findall(r"\w+", code)}.union(*PIECES)
