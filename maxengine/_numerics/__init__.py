"""Pure functions and value types, free of NNX."""
