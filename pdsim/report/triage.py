"""The account of a triage in a terminal."""

from itertools import groupby
from pathlib import PurePath
from textwrap import fill

from pdsim.report.text import printable
from pdsim.study.triage.finding import listed
from pdsim.study.triage.result import Quote, RankState, Triage, Wait

_WIDTH = 100
_QUOTED = 180  # characters of a line; the page and the JSON have more
_MOST_ROWS = 8


def render_triage(triage: Triage) -> str:
    first = triage.first_error
    told = {quote.meaning for quote in (first, *triage.echoes) if quote}
    others = [
        q for q in triage.evidence if not first or (q.file, q.line) != (first.file, first.line)
    ]
    unlike = {quote.meaning: quote for quote in reversed(others)}
    others = [q for q in others if q is unlike[q.meaning] and q.meaning not in told]
    sections = {
        "first error": _quoted(first) if first else [],
        "evidence": [row for quote in others[:4] for row in _quoted(quote)],
        "later errors that only echo it": [
            f"{_by(echo)}{echo.meaning}{_times(echo)}" for echo in triage.echoes
        ],
        "both sides, by room": _rooms(triage),
        "ranks": _capped(_ranks(triage.ranks)),
        "waits": _capped([wait_sentence(wait) for wait in triage.waits]),
        "also": triage.also,
        "known bugs that fit": [
            row
            for each in triage.candidates
            for row in (f"{each.name} ({each.kind}): {each.description}", f"  {each.command}")
        ],
        "collect next": [
            row for step in triage.collect_next for row in (step.why, f"  {step.command}")
        ],
    }
    lines = [headline(triage), _wrapped(triage.summary)]
    lines.append(_wrapped(f"The files cannot tell: {_lowered(triage.cannot_tell)}"))
    for title, rows in sections.items():
        if rows:
            lines += ["", title, *(f"  {_one_line(row)}" for row in rows)]
    if triage.notes:
        lines += ["", *(f"note: {_one_line(note)}" for note in triage.notes)]
    return printable("\n".join(lines))


def headline(triage: Triage) -> str:
    side = triage.suspect_side
    where = f" ({side})" if side and side != triage.suspect else ""
    return f"{triage.category}: " + (
        f"look at {triage.suspect}{where}" if triage.suspect else "no suspect"
    )


def wait_sentence(wait: Wait) -> str:
    awaited = f" -> {listed(wait.waits_for)}" if wait.waits_for else ""
    return f"{listed(wait.waiters)}{awaited}: {wait.where}"


def place_of(quote: Quote) -> str:
    return f"{PurePath(quote.file).name}:{quote.line}"


def _quoted(quote: Quote) -> list[str]:
    about = "  ".join(filter(None, [place_of(quote), quote.time, _by(quote) + quote.meaning]))
    text = quote.text
    if len(text) > _QUOTED:  # an error's reason is at its end
        text = f"{text[: _QUOTED // 3]} ... {text[-_QUOTED * 2 // 3 :]}"
    return [about + _times(quote), f"  | {text}"]


def _rooms(triage: Triage) -> list[str]:
    joined = [
        room
        for room in triage.rooms
        if {"prefill", "decode"} <= {report.who.split(" ")[0] for report in room.reports}
    ]
    return [
        row
        for room in joined[:1]
        for row in (f"room {room.room}", *(f"  {_by(q)}{q.meaning}" for q in room.reports))
    ]


def _ranks(ranks: list[RankState]) -> list[str]:
    def name(rank: RankState) -> str:
        plain = f"{rank.side or ''} {rank.rank}".strip()
        is_unique = sum((r.side, r.rank) == (rank.side, rank.rank) for r in ranks) == 1
        return plain if plain and is_unique else f"{plain} ({rank.source})".strip()

    states = list(dict.fromkeys((rank.side, rank.state) for rank in ranks))
    alike = groupby(
        sorted(ranks, key=lambda rank: states.index((rank.side, rank.state))),
        key=lambda rank: (rank.side, rank.state),
    )
    return [f"{listed(map(name, group))}: {state}" for (_, state), group in alike]


def _capped(rows: list[str]) -> list[str]:
    rest = len(rows) - _MOST_ROWS
    return rows if rest <= 1 else [*rows[:_MOST_ROWS], f"and {rest} more; see --out or --json"]


def _by(quote: Quote) -> str:
    return f"{quote.who}: " if quote.who else ""


def _times(quote: Quote) -> str:
    return f" ({quote.count:,} log lines)" if quote.count > 1 else ""


def _wrapped(text: str) -> str:
    return fill(text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _lowered(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _one_line(text: str) -> str:
    """A file's name may hold a newline, and must not start a line of the account."""
    return text.replace("\n", "\\n")
