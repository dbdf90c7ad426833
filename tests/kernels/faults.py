"""One-line edits to a copy of FlashInfer's headers. Each finds its place by a pattern."""

import re
import shutil
from typing import NamedTuple

HEADERS = {"fusion": "trtllm_allreduce_fusion.cuh", "mnnvl": "trtllm_mnnvl_allreduce.cuh"}
ONE, TWO = "lamport-one-shot", "lamport-two-shot"
SYNC, PDL_WAIT = r"__syncthreads\(\);", r"cudaGridDependencySynchronize\(\);"


class Edit(NamedTuple):
    family: str
    algorithm: str
    after: str  # the edit is at the first match that follows this text
    pattern: str
    replacement: str

    def applied(self, tree, folder):
        copy = shutil.copytree(tree, folder / "include")
        header = copy / "flashinfer/comm" / HEADERS[self.family]
        before, anchor, rest = header.read_text().partition(self.after)
        rest, count = re.subn(self.pattern, self.replacement, rest, count=1)
        assert count == 1, self
        header.write_text(before + anchor + rest)
        return copy


def fusion(*edit):
    return Edit("fusion", *edit)


def mnnvl(*edit):
    return Edit("mnnvl", *edit)


ONESHOT, TWOSHOT = "kernel_oneshot_lamport(", "kernel_twoshot_sync("
FAULTS = {
    "fusion-clear-one-short": fusion(ONE, ONESHOT, "< clear_access", r"\g<0> - 1"),
    "fusion-clear-of-one-rank": fusion(ONE, "comm.update(", r" \* NRanks", ""),
    "fusion-clear-of-next-buffer": fusion(ONE, "int clear_offset", r"\+ 2", "+ 1"),
    "fusion-arrive-without-barrier": fusion(ONE, "struct LamportComm", SYNC, ""),
    "fusion-advance-without-wait": fusion(ONE, "struct LamportComm", r"!= gridDim.x", "< 0"),
    "fusion-poll-any-rank": fusion(ONE, ONESHOT, "done &=", "done ="),
    "fusion-unsanitized": fusion(ONE, ONESHOT, r"remove_neg_zero.*", ""),
    "fusion-no-pdl-wait": fusion(ONE, ONESHOT, PDL_WAIT, ""),
    "fusion-no-second-barrier": fusion(TWO, "sum_val.store(", r"barrier\.sync\(\);", ""),
    "fusion-relaxed-release": fusion(TWO, "class Barrier", r"\.release\.", ".relaxed."),
    "fusion-relaxed-acquire": fusion(TWO, "class Barrier", r"\.acquire\.", ".relaxed."),
    "fusion-release-on-one-gpu": fusion(TWO, "class Barrier", r"release\.sys", "release.gpu"),
    "fusion-flag-before-block-barrier": fusion(TWO, "void sync()", SYNC, ""),
    "fusion-no-closing-block-barrier": fusion(TWO, "while (ld_flag", SYNC, ""),
    "fusion-absent-rows-stale": fusion(TWO, "void sync()", r"st_flag_relaxed\(.*", ""),
    "mnnvl-poll-first-word": mnnvl(ONE, "bool isLamportDirty", r"words\[i\]", "words[0]"),
    "mnnvl-two-buffers": mnnvl(ONE, "void waitAndUpdate", "% 3", "% 2"),
    "mnnvl-advance-without-wait": mnnvl(ONE, "void waitAndUpdate", "< targetCount", "< 1"),
    "mnnvl-counter-not-reset": mnnvl(ONE, "void waitAndUpdate", r"\*mFlagAccessPtr = 0;", ""),
    "mnnvl-no-cluster-wait": mnnvl(ONE, "void ctaArrive", r"__cluster_barrier_wait\(\);", ""),
    "mnnvl-relaxed-arrival": mnnvl(ONE, "void arriveCounter", r"red\.release", "red.relaxed"),
    "mnnvl-scatter-clear-short": mnnvl(
        TWO, "void twoshotAllreduceKernel", r"round_up\((\S+), WorldSize\)", r"\1"
    ),
    "mnnvl-no-broadcast-clear": mnnvl(
        TWO, "void twoshotAllreduceKernel", r"flag\.clearDirty.*BROADCAST\);", ""
    ),
    "mnnvl-arrive-without-barrier": mnnvl(TWO, "void ctaArrive", r"asm.*cta\.sync.*", ""),
    "mnnvl-no-pdl-wait": mnnvl(TWO, "void twoshotAllreduceKernel", PDL_WAIT, ""),
}
HARMLESS = {
    "fusion-poll-with-backoff": fusion(ONE, ONESHOT, "done = true;", r"\g<0> __nanosleep(20);"),
    "fusion-wait-for-at-least": fusion(ONE, "struct LamportComm", "!= gridDim.x", "< gridDim.x"),
    "fusion-extra-fence": fusion(TWO, "void sync()", SYNC, r"__threadfence_system(); \g<0>"),
    "mnnvl-poll-by-atomic": mnnvl(
        ONE, "void waitAndUpdate", r"while \(\*.*\) <", "while (atomicAdd(mFlagAccessPtr, 0) <"
    ),
}
