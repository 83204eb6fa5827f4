"""Batches that are sampled from the model which trains on them."""
