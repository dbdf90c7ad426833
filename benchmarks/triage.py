"""`pdsim triage` on a long log: its CPU time, and whether its memory grows with the log.

    python -m benchmarks.triage [--megabytes 1024]

The log is made up as it is piped in: eight DP ranks' batch lines behind kubectl's prefix, access
lines, and among each thousand lines ten failed transfers, each in a new room, and a traceback of
the HTTP server. One rank crashes at the end. Exits 1 if triage misses that, or if it takes over
1.25 times the memory that a sixteenth of the log does.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import count

from tests.triage.lines import crash, decode_batch, failed, sglang, traceback

PREFIX = "[pod/decode-0/engine] "
MOST_GROWTH = 1.25


def second_of_log(at_s):
    ranks = [f"DP{index} TP{index}" for index in range(8)]
    access = sglang(at_s, "", 'INFO:     192.0.2.1:4000 - "POST /generate HTTP/1.1" 200 OK')
    text = ("".join(decode_batch(at_s, rank) for rank in ranks) + access * 2) * 10
    text += failed(at_s, "DP0 TP0", "Decode transfer", "Aborted by AbortReq.", room=at_s)
    if at_s % 10 == 0:
        text += sglang(at_s, "", traceback("ValueError: too long", "generate_request", "check"))
    return text


def measure(megabytes):
    command = [sys.executable, "-m", "pdsim", "triage", "-", "--json"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    written = 0
    for at_s in count():
        is_last = written >= megabytes * 2**20
        text = crash(at_s, "DP5 TP5") if is_last else second_of_log(at_s)
        written += process.stdin.write("".join(PREFIX + line for line in text.splitlines(True)))
        if is_last:
            break
    process.stdin.close()
    result = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    cpu_s, peak_mb = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(
        f"{megabytes:,} MiB, {sum(result['files'].values()):,} lines: {cpu_s:.1f} CPU-s, "
        f"peak {peak_mb:.0f} MiB; {result['category']}, {result['suspect']}"
    )
    return peak_mb, (result["category"], result["suspect"]) == ("crash", "DP5")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1024)
    megabytes = parser.parse_args().megabytes
    (short_mb, is_short_right), (long_mb, is_right) = map(measure, (megabytes // 16, megabytes))
    print(f"memory grew {long_mb / short_mb:.2f} times")
    return 0 if is_right and is_short_right and long_mb <= MOST_GROWTH * short_mb else 1


if __name__ == "__main__":
    sys.exit(main())
