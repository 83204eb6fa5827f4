"""Qwen3, which normalises each head's queries and keys."""

from maxengine.pretrained.model.config import Config


class Qwen3(Config):
    architecture = "Qwen3"
    has_head_norms = True
