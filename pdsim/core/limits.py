"""Limits on input. Each is far above real use, and is there so that a slip fails at once."""

MAX_RANKS = 16_384
MAX_REQUESTS = 50_000_000  # a week of Azure's 2024 trace has 27 million
MAX_SAMPLES = 4_096
MAX_TOKENS = 2**40
MAX_TOY_POOL_TOKENS = 2**26  # a toy model's KV is really allocated
MAX_LINE_CHARACTERS = 4 * 2**20
MAX_DOCUMENT_BYTES = 16 * 2**20
MAX_NESTING = 32
MAX_VALUES = 1_000_000  # in one YAML or JSON document, with its aliases expanded
MAX_UNSORTED_ROWS = 2_000_000  # a trace that is out of order is sorted in memory
LOOK_AHEAD_ROWS = 100_000  # read past a trace's cut, in case an earlier time follows
MAX_JOBS = 4_096
MAX_SHIPPED_BYTES = 64 * 2**20  # of one file that is sent to a cluster's workers
MAX_LAYOUTS = 1_000  # in one sweep
MAX_SEEDS = 32
