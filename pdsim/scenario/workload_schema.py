"""The `workload` block of a scenario."""

from pdsim.scenario.keys import Count, Keys, NonNegative, Positive, Size


class Scripted(Keys):
    """One request. Its id is its place in the script, from 0."""

    at_s: NonNegative = 0
    input_tokens: Size = 1024
    output_tokens: Size = 256
    max_new_tokens: Size | None = None
    # The first `prefix_tokens` are shared by every request that names the same `prefix`.
    prefix: Count = 0
    prefix_tokens: Count = 0
    input_ids: tuple[Count, ...] | None = None  # real tokens, in place of `input_tokens`
    samples: Size = 1
    reject_first_token: bool = False


class WorkloadKeys(Keys):
    requests: Size = 1000
    rate_per_s: Positive = 8
    input_tokens: Size = 1024
    output_tokens: Size = 256
    max_new_tokens: Size | None = None
    trace: str | None = None
    script: tuple[Scripted, ...] | None = None
