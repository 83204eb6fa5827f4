"""From a file to a tuned adapter in one call. The `maxengine` command calls these functions."""

from maxengine.tune._data import exact_match
from maxengine.tune._dpo import dpo
from maxengine.tune._grpo import grpo
from maxengine.tune._job import Job
from maxengine.tune._sft import sft

__all__ = ["Job", "dpo", "exact_match", "grpo", "sft"]
