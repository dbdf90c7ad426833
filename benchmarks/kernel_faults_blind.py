"""One-line faults that were written after the checker, and that no test or change was fitted to."""

from tests.kernels.faults import ONE, ONESHOT, PDL_WAIT, SYNC, TWO, TWOSHOT, fusion, mnnvl

_LAMPORT, _SYNC_COMM, _BARRIER = "struct LamportComm", "struct SyncComm", "class Barrier"
_ONE_SHOT, _TWO_SHOT = "    oneshotAllreduceFusionKernel(", "void twoshotAllreduceKernel"
_UPDATE, _ARRIVE = "void waitAndUpdate", r"atomicAdd\(counter_ptr, 1\);"

BLIND = {
    "fusion-two-buffers": fusion(ONE, _LAMPORT, r"\+ 1\) % 3", "+ 1) % 2"),
    "fusion-advance-on-arrival": fusion(
        ONE, _LAMPORT, _ARRIVE, r"\g<0> *flag_ptr = (flag_value + 1) % 3;"
    ),
    "fusion-count-not-atomic": fusion(ONE, _LAMPORT, _ARRIVE, "*counter_ptr += 1;"),
    "fusion-clear-by-current-size": fusion(ONE, ONESHOT, "< clear_access", "< tot_access * NRanks"),
    "fusion-clear-with-zeros": fusion(ONE, ONESHOT, r"fill\(-0", "fill(0"),
    "fusion-poll-half-a-packet": fusion(ONE, "bool has_neg_zero", "i < VEC_SIZE", r"\g<0> / 2"),
    "fusion-poll-not-volatile": fusion(ONE, ONESHOT, "load_global_volatile", "load"),
    "fusion-no-first-barrier": fusion(TWO, TWOSHOT, r"barrier\.sync\(\);", ""),
    "fusion-phase-read-without-barrier": fusion(TWO, _SYNC_COMM, SYNC, ""),
    "fusion-phase-advanced-early": fusion(TWO, _SYNC_COMM, "!= gridDim.x", "< 1"),
    "fusion-phase-not-saved": fusion(TWO, TWOSHOT, r"barrier\.m_flag_value", "comm.flag_value"),
    "fusion-barrier-looks-once": fusion(TWO, _BARRIER, r"while \(ld_flag", "if (ld_flag"),
    "fusion-barrier-awaits-equality": fusion(TWO, _BARRIER, "== prev_flag", "!= "),
    "fusion-two-phases": fusion(TWO, "int next_flag", "flag == 2", "flag == 1"),
    "fusion-absent-row-skipped": fusion(TWO, _BARRIER, r"\+ gridDim.x;", "+ 2 * gridDim.x;"),
    "fusion-acquire-in-one-block": fusion(TWO, _BARRIER, r"acquire\.sys", "acquire.cta"),
    "fusion-two-shot-no-pdl-wait": fusion(TWO, TWOSHOT, PDL_WAIT, ""),
    "mnnvl-dirty-index-kept": mnnvl(ONE, _UPDATE, "mCurrentIndex,", "mDirtyIndex,"),
    "mnnvl-clear-of-one-rank": mnnvl(ONE, "  flag.waitAndUpdate(", r" \* WorldSize", ""),
    "mnnvl-idle-thread-skips-clear": mnnvl(ONE, _ONE_SHOT, r"flag\.clearDirty.*", ""),
    "mnnvl-clear-ignores-row": mnnvl(ONE, "void clearDirty", r" \+ blockIdx\.y", ""),
    "mnnvl-unsanitized": mnnvl(ONE, _ONE_SHOT, "sanitizeLamport.*", ""),
    "mnnvl-one-shot-no-pdl-wait": mnnvl(ONE, _ONE_SHOT, PDL_WAIT, ""),
    "mnnvl-poll-on-one-gpu": mnnvl(ONE, "Volatile<float4>", r"ld\.volatile", "ld.relaxed.gpu"),
    "mnnvl-counts-blocks": mnnvl(ONE, _UPDATE, r" / cluster\.num_blocks\(\)", ""),
    "mnnvl-one-arrival-short": mnnvl(TWO, _UPDATE, "< targetCount", r"\g<0> - 1"),
    "mnnvl-one-stage-recorded": mnnvl(TWO, _UPDATE, r"mCurBufferLayout\.numStages", "1"),
    "mnnvl-no-scatter-clear": mnnvl(TWO, _TWO_SHOT, r"flag\.clearDirty.*SCATTER\);", ""),
    "mnnvl-broadcast-polled-twice": mnnvl(TWO, _TWO_SHOT, r"while \(isLamport", "if (isLamport"),
    "mnnvl-poll-last-rank": mnnvl(TWO, "reduceLamportRanksChunked(", "valid &=", "valid ="),
    "mnnvl-two-owners": mnnvl(TWO, _TWO_SHOT, "token % WorldSize", "token % 2"),
    "mnnvl-barrier-of-one-warp": mnnvl(TWO, "void ctaArrive", r"round_up\(.*32u\)", "32u"),
}
