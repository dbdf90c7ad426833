"""Plain data that every layer shares, and the two ways in which pdsim touches a file."""
