"""Engines for tuning language models.

Everything per token has the shape of `tokens`: entry `t` is about token `t` given those before
it, and entry 0 is ignored.
"""

from maxengine._forest import Forest
from maxengine.post_training._batching import pack, pad
from maxengine.post_training._contract import LanguageModel
from maxengine.post_training._distill import DistillEngine
from maxengine.post_training._dpo import DPOEngine
from maxengine.post_training._engine import TokenEngine
from maxengine.post_training._grpo import GRPOEngine, group_advantages
from maxengine.post_training._reward import RewardEngine, ScoreHead
from maxengine.post_training._sft import SFTEngine
from maxengine.post_training._sizing import any_width
from maxengine.post_training._tokens import TokenScores, token_logprobs

__all__ = [
    "DPOEngine",
    "DistillEngine",
    "Forest",
    "GRPOEngine",
    "LanguageModel",
    "RewardEngine",
    "SFTEngine",
    "ScoreHead",
    "TokenEngine",
    "TokenScores",
    "any_width",
    "group_advantages",
    "pack",
    "pad",
    "token_logprobs",
]
