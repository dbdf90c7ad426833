import pytest

import pdsim
from pdsim import InputError
from pdsim.patches import DecodeScheduler, Patch, PrefillScheduler, Scheduler
from pdsim.patches.combine import combine
from tests.support import simulate, with_patch


class Strict(Patch):
    class Decode(DecodeScheduler):
        def screen(self, req):
            return "strict"


class Lenient(Patch):
    class Both(Scheduler):
        def screen(self, req):
            return None


class OtherSide(Patch):
    class Prefill(PrefillScheduler):
        def screen(self, req):
            return None


class Stricter(Strict):
    class Decode(DecodeScheduler):
        def screen(self, req):
            return super().screen(req) + "er"


def test_two_patches_may_not_replace_the_same_piece():
    with pytest.raises(InputError, match=r"Strict and Lenient both replace Scheduler\.screen"):
        combine([Strict, Lenient])
    assert len(combine([Strict, OtherSide]).mixins) == 2


@pytest.mark.parametrize("names", [["Stricter"], ["Strict", "Stricter"], ["Stricter", "Strict"]])
def test_an_extension_includes_what_it_extends_and_comes_first(names):
    run = simulate([(0, 8, 4)], patches=[f"{__file__}:{name}" for name in names])
    assert run.requests[0].reason == "decode: stricter"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class D(DecodeScheduler:\n pass", r"planted\.py:4: .*SyntaxError"),
        ("import no_such_module", r"planted\.py:4: .*ModuleNotFoundError"),
        ("class D:\n pass", "Planted.D changes nothing"),
        (
            "class D(DecodeScheduler):\n def prealocate(self): pass",
            r"nothing calls Planted\.D\.prealocate; did you mean preallocate",
        ),
        (
            "class D(DecodeScheduler):\n def preallocate(self): pass",
            r"Planted\.D\.preallocate must be `async def`",
        ),
        ("def commit(self, req): pass", r"Planted\.commit changes nothing"),
    ],
)
def test_a_patch_that_cannot_work_is_bad_input(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        simulate([(0, 8, 4)], patches=with_patch(tmp_path, source))


def test_a_name_that_is_not_there_is_bad_input(tmp_path):
    [name] = with_patch(tmp_path, "pass")
    for patches, message in [
        ([name + "x"], "it has Planted"),
        ([f"{tmp_path}/gone.py:X"], "cannot read"),
        (["decode-frees-pages-under-inflight-writes"], "did you mean"),
    ]:
        with pytest.raises(InputError, match=message):
            simulate([(0, 8, 4)], patches=patches)
    with pytest.raises(InputError, match="use one of reference"):
        simulate([(0, 8, 4)], scheduler="sglang")


def test_the_search_and_the_judge_pick_up_a_patchs_pool_task_message_and_fault_point(tmp_path):
    source = """
    class Decode(DecodeScheduler):
        def setup(self):
            super().setup()
            self.buffers, self.taken = SlotPool("staging buffers", 64, self.emit), {}

        def enqueue(self, req):
            super().enqueue(req)
            self.taken[req.rid] = self.buffers.take(req.rid)
            self.host.spawn("stager", self.stage(req.rid))

        async def stage(self, rid):
            await self.host.sleep(1000)
            self.courier.post(self.ports.mailbox.address, Note("staged", rid))

        def on_note(self, note):
            super().on_note(note)
            if not self.fault_point("staging_fails", note.rid):
                self.buffers.give(note.rid, self.taken.pop(note.rid))
    """
    scenario = {"model": "toy", "patches": with_patch(tmp_path, source)}
    result = pdsim.fuzz(scenario, examples=1000, out=tmp_path)
    assert result.finding.mechanism == "decode leaks staging buffers"
    [fault] = pdsim.load(result.counterexample).faults
    assert fault.point == "staging_fails"
