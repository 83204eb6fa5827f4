"""What the log and `print` show of answers."""

import math
from typing import Any

from maxengine.pretrained.data.tags import as_shown
from maxengine.pretrained.rl.refill import Scored

Record = dict[str, Any]


def records_of(group: Scored) -> list[Record]:
    """Returns one for each answer. Its rewards have their columns' names."""
    return [
        {
            "prompt": as_shown(episode.prompt.example.conversations[0].messages),
            "answer": "\n".join(episode.turns),
            "messages": episode.messages,
            "finished": episode.draft.finished,
            **{
                name.replace("rewards", "reward", 1): None if math.isnan(x[i]) else float(x[i])
                for name, x in group.scores.items()
            },
        }
        for i, episode in enumerate(group.episodes)
    ]


def lines_of(records: list[Record]) -> list[str]:
    """Describes a group. All text is quoted, so that no control character acts on a terminal."""
    lines = []
    if records:
        lines += ["The latest prompt:", *_quoted(records[0]["prompt"])]
    for number, record in enumerate(records, 1):
        facts = [f"{name} {_brief(x)}" for name, x in record.items() if name.startswith("reward")]
        facts += [] if record["finished"] else ["cut off"]
        lines += [", ".join([f"Answer {number}", *facts]), *_quoted(record["messages"])]
    return lines


def _quoted(messages: list[dict[str, Any]]) -> list[str]:
    return [f"  {x['role']}: {x['content']!r}" for x in messages]


def _brief(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:.3g}"
