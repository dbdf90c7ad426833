"""Bytes between the processes of a group: over gloo, and through shared memory."""
