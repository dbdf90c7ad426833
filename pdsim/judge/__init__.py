"""Events in, verdict out."""
