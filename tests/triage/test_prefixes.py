import json

import pytest

from pdsim.importers.logs.prefixes import bare, unwrap

LINE = "[2026-03-09 03:12:40 DP2 TP2] Decode batch, #running-req: 21"


@pytest.mark.parametrize(
    ("prefix", "source"),
    [
        ("", ""),
        ("2026-03-09T03:12:40.100000000Z ", ""),
        ("2026-03-09T03:12:40.1+08:00 stderr F ", ""),
        ("[pod/decode-0/engine] 2026-03-09T03:12:40Z ", "decode-0/engine"),
        ("\x1b[36mdecode-1  | \x1b[0m", "decode-1"),
        ("^[[36m(Server pid=29, ip=192.0.2.5)^[[0m ", "Server pid=29, ip=192.0.2.5"),
        ("[36m(Server pid=29)[0m ", "Server pid=29"),
        (" 3: ", "3"),
        ("Mar  9 03:12:40 gpu-7 python3[411]: ", "gpu-7 python3"),
        ("[1,0]<stderr>:", "1,0"),
        ("> [decode-0] ", "decode-0"),
    ],
)
def test_a_collectors_prefix_comes_off_and_names_the_source(prefix, source):
    assert unwrap(f"{prefix}{LINE}   ")[:2] == (LINE, source)


@pytest.mark.parametrize(
    "line",
    [
        "(Worker_TP0 pid=7) INFO 11-03 13:20:08 [core.py:1] waited [5ms]",
        "    send (zmq/sugar/socket.py:713)",
        '{"loads": []}',
        '{"log": cut',
    ],
)
def test_the_programs_own_text_stays(line):
    assert bare(line) == line


def test_a_json_record_gives_its_message():
    assert bare(json.dumps({"log": LINE + "\n", "stream": "stderr"})) == LINE
