"""The real world: processes, collectives, KV transports and executors."""
