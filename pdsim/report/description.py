"""A description, for the terminal."""

from pdsim.report.text import printable, table
from pdsim.study.describe import Description, SideSizes


def render_description(description: Description) -> str:
    blocks = (
        [f"{description.model} on {description.hardware}"],
        table(_totals(description), "<<"),
        table(_layers(description), "><<<"),
        _sides(description),
        [f"note: {note}" for note in description.notes],
    )
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


def _totals(description: Description) -> list[tuple[str, str]]:
    parameters = _count(description.parameters)
    if description.active_parameters != description.parameters:
        parameters += f", of which {_count(description.active_parameters)} are active"
    rows = [
        ("parameters", parameters),
        ("weights", f"{description.weights_gb:,.{1 if description.weights_gb >= 1 else 3}f} GB"),
        ("KV", f"{description.kv_bytes_per_token:,} bytes a token"),
    ]
    if description.window_tokens:
        size, tokens = description.window_bytes_per_token, description.window_tokens
        rows.append(("window KV", f"{size:,} bytes for each of the last {tokens:,} tokens"))
    if description.state_bytes_per_request:
        rows.append(("state", f"{description.state_bytes_per_request:,} bytes a request"))
    return [*rows, ("context", f"{description.context_length:,} tokens")]


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:,.1f} B" if parameters >= 1e9 else f"{parameters / 1e6:,.1f} M"


def _layers(description: Description) -> list[tuple[str, ...]]:
    rows = [
        (str(kind.count), kind.mixer, kind.mlp, ", ".join(kind.precisions))
        for kind in description.layers
    ]
    return [("layers", "mixer", "MLP", "precision"), *rows]


def _sides(description: Description) -> list[str]:
    sides: dict[str, SideSizes] = {"colocated": description.decode}
    if description.prefill:
        sides = {"prefill": description.prefill, "decode": description.decode}
    cells = {
        "GPUs": "{.gpus:,}",
        "usable GB a GPU": "{.usable_gb:,.1f}",
        "weights GB a GPU": "{.weights_gb:,.1f}",
        "KV bytes a token a GPU": "{.kv_bytes_per_token:,}",
        "KV pool, tokens": "{.max_total_tokens:,}",
        **({"window pool, tokens": "{.window_tokens:,}"} if description.window_tokens else {}),
        **({"state slots": "{.state_slots:,}"} if description.state_bytes_per_request else {}),
        "running requests": "{.max_running_requests:,}",
    }
    rows = [
        ("", *sides),
        *((label, *map(cell.format, sides.values())) for label, cell in cells.items()),
        ("fits", *("yes" if side.fits else "NO" for side in sides.values())),
    ]
    return table(rows, "<" + ">" * len(sides))
