import gzip
import json
import re
import tracemalloc
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import pdsim
from pdsim.core.errors import InputError
from pdsim.core.limits import MAX_LINE_CHARACTERS
from pdsim.importers.traces import selection
from pdsim.scenario.load import load_scenario
from pdsim.workloads import open_workload, workload_notes

SHARED = Path(__file__).parents[3] / "shared" / "traces"
EXPECTED = [(0, 1374, 44), (1.5, 396, 1109), (90000.25, 20, 1)]
ROWS = "0.0,1374,44\n1.5,396,1109\n90000.25,20,1\n"
HEADER = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
VIDUR = HEADER + ROWS
SEMICOLONS = HEADER.replace(",", ";")
AZURE_HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
MOONCAKE = [
    {"timestamp": 1000 * at_s, "input_length": i, "output_length": o, "hash_ids": []}
    for at_s, i, o in EXPECTED
]


def azure(spell, start=datetime(2023, 11, 16, 18, 15, 46)):
    rows = (f'"{spell(start + timedelta(seconds=t))}",{i},{o}' for t, i, o in EXPECTED)
    return AZURE_HEADER + "\r\n".join(rows)


def dated(pattern, **keywords):
    return azure(lambda moment: moment.strftime(pattern), **keywords)


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def open_trace(tmp_path):
    def open_(content, **keys):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_workload(load_scenario({"workload": {"trace": str(path), **keys}}))

    return open_


def rows_of(workload):
    arrivals = list(workload.arrivals())
    assert [arrival.request.id for arrival in arrivals] == list(range(workload.total))
    return [(a.at_ns / 1e9, a.request.input_tokens, a.request.output_tokens) for a in arrivals]


SAME = {
    "vidur": VIDUR,
    "azure": dated("%Y-%m-%d %H:%M:%S.%f0"),
    "azure 2024": azure(lambda moment: f"{moment}+00:00"),
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    + "".join(f"{t + 5},GPT-4,{i},{o},{i + o},API log\n" for t, i, o in EXPECTED),
    "mooncake": json_lines(MOONCAKE),
    "bailian": json_lines(r | {"timestamp": r["timestamp"] / 1000, "chat_id": 1} for r in MOONCAKE),
    "bom": VIDUR.encode("utf-8-sig"),
    "utf-16": VIDUR.encode("utf-16"),
    "utf-16 without a mark": json_lines(MOONCAKE).encode("utf-16-le"),
    "gzip": gzip.compress(VIDUR.encode("utf-16")),
    "legacy title": f"Données\nsep=,\n\n{VIDUR}".encode("cp1252"),
    "carriage returns": VIDUR.replace("\n", "\r"),
    "tabs": VIDUR.replace(",", "\t"),
    "spaces": VIDUR.replace(",", "   "),
    "decimal commas": VIDUR.replace(",", ";").replace(".", ","),
    "german thousands": SEMICOLONS + "0;1.374;44\n1,500;396;1.109\n90.000,25;20;1\n",
    "english thousands": HEADER + '0,"1,374",44\n1.500,396,"1,109"\n"90,000.25",20.0,1e0\n',
    "spaced thousands": VIDUR.replace("1374", "1\u202f374"),
    "case, order and extras": "Num Decode Tokens,note,ARRIVED_AT,num_prefill_tokens\n"
    + "".join(f'{o},"two\nlines",{t},{i}\n' for t, i, o in EXPECTED),
    "blanks and comments": HEADER + ROWS.replace("\n", "\n\n,,\n# checked, 2024\n"),
    "joined files": HEADER + ROWS.replace("\n", f"\n\ufeff{HEADER}"),
    "unsorted": HEADER + "".join(reversed(ROWS.splitlines(keepends=True))),
    "us dates": dated("%m/%d/%Y %I:%M:%S.%f %p"),
    "german dates": dated("%d.%m.%Y %H:%M:%S,%f"),
    "named months": dated("%a, %d %b %Y %H:%M:%S.%f GMT"),
    "order shown by a later row": dated("%d/%m/%y %H:%M:%S.%f", start=datetime(2023, 11, 12)),
    "unix milliseconds": azure(lambda t: round((t - datetime(1970, 1, 1)).total_seconds() * 1e3)),
    "json array": json.dumps(MOONCAKE, indent=2),
    "json spread over lines": "".join(json.dumps(record, indent=1) for record in MOONCAKE),
    "json in capitals and quotes": json_lines(
        {key.upper(): value if value == [] else str(value) for key, value in record.items()}
        for record in MOONCAKE
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(open_trace, name):
    workload = open_trace(SAME[name])
    assert rows_of(workload) == EXPECTED
    assert workload_notes(workload) == []


def test_a_grouped_count_settles_a_grouped_time(open_trace):
    content = SEMICOLONS + "0;1;1\n1.185;1.087;1\n"
    assert rows_of(open_trace(content)) == [(0, 1, 1), (1185, 1087, 1)]


def test_an_array_longer_than_one_read(open_trace):
    assert rows_of(open_trace(json.dumps(MOONCAKE[:1] * 2000))) == EXPECTED[:1] * 2000


AMBIGUOUS_DATES = dated("%d/%m/%Y %H:%M:%S.%f", start=datetime(2023, 2, 1))
REFUSED = {
    "empty": ("", ":1: the file is empty"),
    "pasted from Markdown": (f"```csv\n{VIDUR}```\n", "remove the Markdown fence"),
    "header only": (HEADER, "no row has both"),
    "no header": (ROWS, ":1: no known header"),
    "misspelt column": (VIDUR.replace("decode_tokens", "decode_toks"), "rename 'num_decode_toks'"),
    "twin columns": ("arrived_at," + VIDUR, "two columns are named arrived_at"),
    "no times": (VIDUR.replace("arrived_at", "x"), "set workload.rate_per_s"),
    "word": (VIDUR.replace("396", "n/a"), ":3: num_prefill_tokens: 'n/a' is not a number"),
    "negative": (VIDUR.replace("396", "-396"), ":3: num_prefill_tokens: '-396' is not a token"),
    "fraction": (VIDUR.replace("396", "3.961"), "'3.961' is not a whole number"),
    "fraction, with nothing to tell": (AZURE_HEADER + "2024-05-10,374.125,1", "not a whole"),
    "rows above the header": (ROWS + VIDUR, ":1: a row stands above the header on line 4"),
    "error cell": (VIDUR.replace("1.5", "#DIV/0!"), ":3: arrived_at: '#DIV/0!' is not a number"),
    "dashes": (VIDUR + "-,-,-\n", ":5: arrived_at"),
    "cut short": (VIDUR + "90001,5", ":5: 2 cells where the header has 3"),
    "bare decimal comma": (VIDUR.replace("1.5", "1,5"), ":3: 4 cells"),
    "stray quote": (VIDUR.replace("1.5", '"1.5'), ":3: not valid CSV"),
    "two readings": (SEMICOLONS + "0;1;1\n1,500;1;1\n", ":3: arrived_at: '1,500' could be 1500 or"),
    "day or month": (AMBIGUOUS_DATES, "set workload.date_order"),
    "zones": (AZURE_HEADER + "2024-05-10 00:00,1,1\n2024-05-10 00:01+02:00,1,1", "time zone"),
    "spreadsheet's clock": (AZURE_HEADER + "15:46.7,1,1", "'15:46.7' is not a date"),
    "spreadsheet's days": (AZURE_HEADER + "45246.76,1,1", "its unit is unknown"),
    "finer unit later": (HEADER + "0,1,1\n1700000000000,1,1", "too large a time in seconds"),
    "uptime in nanoseconds": (HEADER + "86400000000000,1,1", "unknown; set workload.time_unit"),
    "broken json": (json_lines(MOONCAKE)[:-9], ":3: not valid JSON"),
    "misspelt key": (json_lines(MOONCAKE).replace("input_length", "input_len"), "'input_len'"),
    "true": (json_lines([MOONCAKE[0] | {"input_length": True}]), "expected a number, not true"),
    "deep json": ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "not valid JSON"),
    "long line": (VIDUR + "0" * (MAX_LINE_CHARACTERS + 1), ":5: longer than the limit"),
    "cut gzip": (gzip.compress(VIDUR.encode())[:-12], "cannot be read"),
    "spreadsheet": (b"PK\x03\x04", "save it as CSV"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_before_the_run(open_trace, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=re.escape(message)):
        open_trace(content)


def test_date_order_settles_ambiguous_dates(open_trace):
    assert rows_of(open_trace(AMBIGUOUS_DATES, date_order="day-first")) == EXPECTED
    assert rows_of(open_trace(AMBIGUOUS_DATES, date_order="month-first"))[2][0] > 30 * 86400


def test_rows_without_tokens_are_counted(open_trace):
    workload = open_trace(VIDUR + "90001,5,0\n")
    assert rows_of(workload) == EXPECTED
    assert workload_notes(workload)[0].endswith("no output tokens: 1")


@pytest.mark.parametrize(("extra", "size"), [({}, 512), ({"chat_id": 0}, 16)])
def test_hash_ids_become_shared_prefixes(open_trace, extra, size):
    record = {"timestamp": 0, "input_length": 3 * size - 1, "output_length": 1} | extra
    content = json_lines(record | {"hash_ids": ids} for ids in ([0, 1, 2], [0, "1", 3], [0]))
    workload = open_trace(content)
    first, second, third = (arrival.request.spans for arrival in workload.arrivals())
    assert first[0] == second[0] == (third[0][0], 2 * size)
    assert len({first[-1], second[-1], third[-1]}) == 3
    assert "hash_ids are not one for each" in workload_notes(workload)[0]


def timed(times):
    return json_lines(
        {"timestamp": time, "input_length": 100, "output_length": 4} for time in times
    )


@pytest.mark.parametrize("spell", [str, int])
@pytest.mark.parametrize(("unit", "per_s"), [("s", 1), ("ms", 10**3), ("us", 10**6), ("ns", 10**9)])
def test_times_in_any_unit(open_trace, unit, per_s, spell):
    unix = open_trace(timed(spell((1_700_000_000 + at_s) * per_s) for at_s in (0, 2, 4)))
    assert [row[0] for row in rows_of(unix)] == [0, 2, 4]
    assert any("read as Unix time" in note for note in workload_notes(unix)) == (unit != "ms")
    stated = open_trace(HEADER + f"{7 * per_s},1,1\n{9 * per_s},1,1", time_unit=unit)
    assert ([row[0] for row in rows_of(stated)], workload_notes(stated)) == ([0, 2], [])


def test_unix_times_keep_their_fractions(open_trace):
    assert rows_of(open_trace(timed([1700000000.0, 1700000030.5])))[1][0] == 30.5
    workload = open_trace(timed(["1700000000000000001", "1700000000000000004"]))
    assert [arrival.at_ns for arrival in workload.arrivals()] == [0, 3]


@pytest.mark.parametrize(
    ("content", "seen"),
    [
        (timed([0, 0.5, 2.25]), "only 1.1 ms apart"),
        (timed([0, 10**6, 3 * 10**6]), "1,500 s apart"),
        (HEADER + "0,100,10\n1700000000,100,10", "a gap of 19,676 days"),
    ],
)
def test_a_pace_that_suggests_another_unit_gets_a_note(open_trace, content, seen):
    (note,) = workload_notes(open_trace(content))
    assert seen in note and note.endswith("set workload.time_unit")


@pytest.mark.parametrize(
    ("ids", "keys", "cached", "noted"),
    [
        (64, {}, 128, True),
        (64, {"block_size": 32}, 128, False),
        (62, {}, 132, True),
        (5, {"block_size": 100}, 400, True),
        (5, {}, 2048, False),
    ],
)
def test_the_size_of_a_hash_block(tmp_path, ids, keys, cached, noted):
    tokens = 2048 + 512 * (ids == 5)
    records = [
        {"timestamp": 2000 * turn, "input_length": tokens, "output_length": 4}
        | {"hash_ids": [0, 1, 2, 3, *range(100 * turn, 100 * turn + ids - 4)]}
        for turn in (1, 2)
    ]
    (tmp_path / "trace").write_text(json_lines(records))
    result = pdsim.run({"workload": {"trace": str(tmp_path / "trace"), **keys}}).result
    assert result.total_cached_tokens == cached
    assert any("workload.block_size" in note for note in result.notes) == noted


def test_ids_for_a_shared_opening_alone_keep_the_formats_size(open_trace):
    record = {"timestamp": 0, "input_length": 4096, "output_length": 1, "hash_ids": [7]}
    first, second = open_trace(json_lines([record] * 2)).arrivals()
    assert first.request.spans[0] == second.request.spans[0] == (0, 512)


def numbered(times):
    return HEADER + "".join(f"{100 + time},{time + 1},1\n" for time in times)


@pytest.mark.parametrize("times", [range(10), [3, 9, 1, 0, 4, 8, 2, 7, 6, 5]])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"start_s": 2, "end_s": 5}, [(0, 3), (1, 4), (2, 5)]),
        ({"requests": 2}, [(0, 1), (1, 2)]),
        ({"start_s": 6.5, "requests": 2, "speedup": 4}, [(0.125, 8), (0.375, 9)]),
        ({"start_s": 9, "requests": 5}, [(0, 10)]),
    ],
)
def test_cuts_do_not_depend_on_the_order_of_rows(open_trace, times, keys, expected):
    assert [row[:2] for row in rows_of(open_trace(numbered(times), **keys))] == expected


def test_a_window_past_the_end_gives_the_span(open_trace):
    with pytest.raises(InputError, match=r"the last one read is at 9\.0 s"):
        open_trace(numbered(range(10)), start_s=50)


def test_a_cut_leaves_the_rest_unread_and_says_so(open_trace, monkeypatch):
    monkeypatch.setattr(selection, "LOOK_AHEAD_ROWS", 10)
    workload = open_trace(numbered(range(2000)) + "broken", requests=3)
    assert len(rows_of(workload)) == 3
    assert "not read" in workload_notes(workload)[0]


def test_a_sorted_trace_is_streamed(open_trace):
    content = numbered(range(15_000)).encode()
    tracemalloc.start()
    workload = open_trace(content, requests=15_000)
    for arrival in workload.arrivals():
        workload.follow_ups(arrival.request.id, 0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1_000_000  # the rows alone would take 2 MB


@pytest.mark.parametrize(
    ("limit", "times", "keys"),
    [
        ("MAX_REQUESTS", range(9), {}),
        ("MAX_REQUESTS", range(9), {"end_s": 99}),
        ("MAX_UNSORTED_ROWS", range(9, 0, -1), {}),
        ("MAX_UNSORTED_ROWS", range(9, 0, -1), {"end_s": 99}),
    ],
)
def test_row_limits(open_trace, monkeypatch, limit, times, keys):
    monkeypatch.setattr(selection, limit, 5)
    with pytest.raises(InputError, match="cut it with"):
        open_trace(numbered(times), **keys)
    assert open_trace(numbered(times), requests=4).total == 4


def test_lengths_alone_take_a_rate_or_a_closed_loop(open_trace):
    lengths = "num_prefill_tokens,num_decode_tokens\n" + "7,3\n" * 1000
    assert rows_of(open_trace(lengths, rate_per_s=10))[-1] == (pytest.approx(100, rel=0.1), 7, 3)
    assert len(list(open_trace(lengths, max_concurrency=4).arrivals())) == 4


def test_a_trace_that_shrinks_during_the_run_is_noticed(open_trace, tmp_path):
    workload = open_trace(VIDUR)
    (tmp_path / "trace").write_text(HEADER + "0,1,1\n")
    with pytest.raises(InputError, match="changed during the run"):
        rows_of(workload)


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public traces are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "totals"),
    [
        ("mooncake_conversation.jsonl", (12_031, 144_793_823, 4_122_048)),
        ("azure_2023_conversation.csv", (19_366, 22_361_870, 4_088_665)),
        ("vidur_conversation_head.csv", (1_999, 2_209_141, 529_711)),
    ],
)
def test_public_traces_have_their_totals(name, totals):
    rows = rows_of(open_workload(load_scenario({}, trace=SHARED / name)))
    assert (len(rows), sum(row[1] for row in rows), sum(row[2] for row in rows)) == totals


def test_a_gap_of_decades_costs_nothing(tmp_path):
    (tmp_path / "trace").write_text(HEADER + "0,100,10\n1700000000,100,10")
    result = pdsim.run({"workload": {"trace": str(tmp_path / "trace")}}).result
    assert (result.verdict, result.completed) == ("ok", 2)
    assert any("a gap of 19,676 days" in note for note in result.notes)
