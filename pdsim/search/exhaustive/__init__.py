"""Every interleaving of a small flag protocol. docs/protocols.md argues why each reduction holds."""
