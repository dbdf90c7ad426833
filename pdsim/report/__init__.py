"""Results for people: terminal, files and HTML."""
