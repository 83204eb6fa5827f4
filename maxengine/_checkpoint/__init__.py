"""Saves and restores an engine's state."""
