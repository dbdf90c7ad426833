"""Outside engines under test: what they share, and a folder for each."""
