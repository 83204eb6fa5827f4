"""From files and records to batches of tokens."""
