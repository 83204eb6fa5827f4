"""Engines for tuning language models. They use only maxengine's public API.

Everything per token has the shape of `tokens`: entry `t` is about token `t` given those before
it, and entry 0 is ignored.
"""

from maxengine.post_training._dpo import DPOEngine
from maxengine.post_training._grpo import GRPOEngine, group_advantages
from maxengine.post_training._sft import SFTEngine
from maxengine.post_training._tokens import token_logprobs

__all__ = ["DPOEngine", "GRPOEngine", "SFTEngine", "group_advantages", "token_logprobs"]
