"""Every interleaving of a small flag protocol. docs/protocols.md says why the reductions hold."""
