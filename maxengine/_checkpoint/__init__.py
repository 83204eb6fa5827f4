"""Named arrays to a directory and back. It knows no engine."""
