"""Turns pictures into the embeddings that a language model takes in the place of some tokens."""

from maxengine.pretrained.model.vision.processor import Processor

__all__ = ["Processor"]
