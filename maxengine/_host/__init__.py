"""Launches the steps of a live engine: compiling, donating, placing and reporting."""
