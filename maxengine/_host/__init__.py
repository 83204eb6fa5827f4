"""Launches steps for a live engine: compiling, donating, placing and reporting."""
