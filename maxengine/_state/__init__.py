"""What a step is given: an engine's variables, its options, and a batch."""
