"""`fit`, and what it shows and keeps of a run."""
