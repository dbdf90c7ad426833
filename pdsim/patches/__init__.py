"""Loading and combining patches."""
