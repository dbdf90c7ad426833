"""The real world: processes, collectives, KV transports and executors."""

import pdsim  # noqa: F401  (it makes released module names importable, this package's too)
