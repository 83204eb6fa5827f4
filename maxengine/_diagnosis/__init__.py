"""`Engine.diagnose`: which rows, weights and operation are behind a bad step."""
