"""The record of a run, and what shows it: tables, plots, the progress bar and TensorBoard."""
