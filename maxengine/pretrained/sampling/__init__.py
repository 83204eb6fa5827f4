"""Sampling from a model: for trying it, and for reinforcement learning."""
