"""KV transports. Each only moves bytes; one port stands over them all."""
