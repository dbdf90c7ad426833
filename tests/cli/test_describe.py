import json


def test_it_answers_when_the_weights_do_not_fit(pdsim):
    arguments = (
        "describe",
        "quickstart",
        "--set",
        "model=llama-3.1-70b",
        "--set",
        "decode.tp_size=4",
    )
    answer = pdsim(*arguments, "--json")
    description = json.loads(answer.out)
    assert answer.status == 0
    assert round(description["parameters"] / 1e9, 1) == 70.6
    assert description["kv_bytes_per_token"] == 327_680
    fits = description["fits"], description["prefill"]["fits"], description["decode"]["fits"]
    assert fits == (False, False, True)
    assert "do not fit: 141.1 GB" in description["notes"][0]
    assert "80  full attention, 64/8 heads" in pdsim(*arguments).out


def test_a_protocol_has_nothing_to_describe(pdsim):
    assert pdsim("describe", "lamport").status == 2
