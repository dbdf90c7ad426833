from tests.protocols.cases import check, verdict


def test_fences_matter_only_in_weak_memory():
    assert verdict(kind="ring", fences=False) == "corruption"
    assert verdict(kind="ring", fences=False, memory_model="sc") == "ok"


def test_raising_the_written_flag_first_loses_a_read_flag_so_a_message_is_read_twice():
    finding = check(kind="ring", publish="written-then-reset", memory_model="sc").finding
    assert "message 2: chunk 0 holds other bytes" in finding.summary
    assert finding.timeline[-1].what == "message 2: read <- writer (message 0: write)"
