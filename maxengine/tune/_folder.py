"""The folder of a job: its settings, what it has found out, and its model card."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from maxengine._checkpoint.lock import locked
from maxengine._checkpoint.store import Store
from maxengine.pretrained.model.files import read_json
from maxengine.pretrained.model.folder import check_can_replace
from maxengine.tune._options import Name

SETTINGS, FACTS, RUN, PLOT, CARD = "settings.yaml", "facts.json", "run", "plot.png", "README.md"
_NAMES_OF_FILES = "model", "data", "convert", "reward"  # These stay out of the card.
_METHODS = {"sft": "supervised fine-tuning", "dpo": "DPO", "grpo": "GRPO"}


class Folder:
    """Reads a job's folder, or raises if it holds files that the job would replace.

    Attributes:
      facts: The command, the settings, the data's counts and the held-out figures. They are empty
        until a step has been saved, so a job that failed before that can start with other settings.
    """

    def __init__(self, out: Name) -> None:
        if not Store(out).is_local:
            raise ValueError(f"out={out!r} is a URL. Pass a folder, and copy it there afterwards.")
        self.path = path = Path(out).expanduser().resolve()
        self.facts = facts_in(path)
        if not self.facts:
            for name in SETTINGS, FACTS, RUN, PLOT, CARD, "adapter_config.json", "config.json":
                if (path / name).exists():
                    raise FileExistsError(
                        f"Tuning would replace {name} in {path}. Pass a new folder as out."
                    )
        check_can_replace(path)
        if not self._has_trained():
            self.facts = {}

    def _has_trained(self) -> bool:
        saved = (x.name.partition(".")[0] for x in self.path.glob(f"{RUN}/*"))
        return any(x.isdigit() and x != "0" for x in saved) or "after" in facts_in(self.path)

    @contextlib.contextmanager
    def begun(self, facts: dict[str, Any]) -> Iterator[None]:
        """Keeps other processes out. A new job's facts and settings are written first."""
        with locked(Store(self.path)):
            if not self.facts:
                if self._has_trained():
                    raise FileExistsError(f"Another job has just used {self.path}. Run this again.")
                shutil.rmtree(self.path / RUN, ignore_errors=True)
                self.note(writer="maxengine", id=uuid.uuid4().hex[:8], **facts)
                (self.path / SETTINGS).write_text(
                    yaml.safe_dump(facts["settings"], sort_keys=False)
                )
            yield

    def note(self, **facts: Any) -> None:
        self.facts |= facts
        Store(self.path).write_file(self.path / FACTS, json.dumps(self.facts, indent=2).encode())


def facts_in(folder: Path) -> dict[str, Any]:
    """Returns nothing for a folder that no job has written."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if (facts := read_json(folder / FACTS)).get("writer") == "maxengine":
            return facts
    return {}


def card_of(facts: dict[str, Any], is_merged: bool = False) -> str:
    """Returns the model card of a finished job. It has no example's text and no path."""
    base, command = facts["base"], facts["command"]
    header = {"library_name": "transformers" if is_merged else "peft"}
    task = "image-text-to-text" if "image_tokens" in facts["settings"] else "text-generation"
    header |= {"pipeline_tag": task} | ({"base_model": base} if base else {})
    named = f"[{base}](https://huggingface.co/{base})" if base else "a model from a local folder"
    kind = (
        f"This is {named} with a LoRA adapter merged in"
        if is_merged
        else f"This is a LoRA adapter for {named}"
    )
    figures = [(k, f"{facts['before'][k]:.4g}", f"{x:.4g}") for k, x in facts["after"].items()]
    settings = [x for x in facts["settings"].items() if x[0] not in _NAMES_OF_FILES]
    parts = [
        f"---\n{yaml.safe_dump(header | {'tags': ['maxengine', command]})}---",
        f"# A model tuned by {_METHODS[command]}",
        f"{kind}. It was trained with maxengine, for {facts['steps']:,} steps.",
        "## Held-out figures",
        _table(("Figure", "Before", "After"), figures),
        "## Data",
        _table(("Count", "Value"), [(k, f"{x:,}") for k, x in facts["counts"].items()]),
        "## Settings",
        _table(("Setting", "Value"), settings),
    ]
    return "\n\n".join(parts) + "\n"


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = header, ["---"] * len(header), *rows
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
