import json
import signal
import socket
import urllib.request

import pytest

from pdsim.cli.main import main
from tests.serve.harness import generate_body
from tests.serve.process import served


@pytest.mark.parametrize(
    ("number", "scheduler"), [(signal.SIGINT, "reference"), (signal.SIGTERM, "sglang-0.5.3")]
)
def test_a_signal_gives_the_verdict(tmp_path, number, scheduler):
    with served("toy", "--set", f"scheduler={scheduler}", "--out", str(tmp_path)) as server:
        assert server.urls["serving"].startswith("http://127.0.0.1:")
        body = json.dumps(generate_body()).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(server.urls["serving"] + "/generate", body, timeout=60).read()
        status, result = server.stop(number)
    assert (status, result["verdict"], result["completed"]) == (0, "ok", 1)
    assert json.loads((tmp_path / "result.json").read_text()) == result
    assert "median TTFT" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_what_cannot_be_served_is_bad_input(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            (["toy", "--port", str(taken.getsockname()[1])], "already in use"),
            (["toy", "--port", "0", "--tokenizer", "missing.json"], "missing.json"),
            (["lamport"], "flag protocol"),
        ]:
            with pytest.raises(SystemExit) as exit:
                main(["serve", *arguments])
            assert (exit.value.code, cause in capsys.readouterr().err) == (2, True)
