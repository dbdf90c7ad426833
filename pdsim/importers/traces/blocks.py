"""How many tokens one of a trace's hash ids stands for."""

from math import log2

from pdsim.importers.traces.formats import Row

SAMPLE_ROWS = 256


def fits(row: Row, size: int) -> bool:
    """Whether it has an id for each block, with or without one for a last, partial block."""
    return not row.blocks or abs(len(row.blocks) * size - row.input_tokens) < size


def block_size_of(sample: list[Row], usual: int) -> int:
    """The format's own, unless the rows rule it out."""
    rows = [row for row in sample if row.blocks and row.input_tokens]
    counts = [len(row.blocks or ()) for row in rows]
    if 2 * sum(fits(row, usual) for row in rows) >= len(rows):
        return usual
    mean = max(1, sum(row.input_tokens for row in rows) / sum(counts))
    candidates = 2 ** round(log2(mean)), 2 ** round(log2(mean) + 0.5), round(mean)
    size: int = max(candidates, key=lambda size: sum(fits(row, size) for row in rows))
    # Too many ids can mean nothing else. Too few may be those of a shared opening alone, unless
    # their number follows the length of the prompt.
    follows = len(set(counts)) > 2 and all(fits(row, size) for row in rows)
    return size if size < usual or follows else usual
