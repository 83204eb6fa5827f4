"""Replaces the files of a model in a folder, and never touches the user's other files.

The new files are written in a hidden folder inside it. Then the configs are removed, the other
files moved in, and the new config last, so no loader ever finds a mixture of two exports.
"""

import contextlib
import fnmatch
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

MARK = {"format": "pt", "writer": "maxengine"}  # In the metadata of exported weights.
_STAGING = ".export"
_CONFIGS = "config.json", "adapter_config.json"
_OF_A_MODEL = (
    *_CONFIGS,
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
    *("model.safetensors", "model-[0-9][0-9][0-9][0-9][0-9].safetensors"),
    *("model.safetensors.index.json", "adapter_model.safetensors"),
)


def _files_of_a_model(folder: Path) -> list[Path]:
    """Returns what a loader may read, with the configs first."""
    paths = (x for x in folder.iterdir() if any(fnmatch.fnmatch(x.name, p) for p in _OF_A_MODEL))
    return sorted(paths, key=lambda path: path.name not in _CONFIGS)


def check_can_replace(target: Path) -> None:
    if not target.exists():
        return
    if target.is_dir() and ((target / _STAGING).is_dir() or not _files_of_a_model(target)):
        return
    # An adapter's export has no config.json, so one beside it is the user's.
    for path in target.glob("model*" if (target / "config.json").exists() else "*.safetensors"):
        with contextlib.suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
            if MARK.items() <= (file.metadata() or {}).items():
                return
    raise FileExistsError(
        f"{target} holds files that export did not write, and would replace. Pass a new or empty "
        "folder."
    )


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields the folder to write in. Its files replace the model in `target` if nothing fails."""
    staging, is_new = target / _STAGING, not target.exists()
    staging.mkdir(parents=True, exist_ok=True)
    _remove(list(staging.iterdir()))  # What a killed export left.
    try:
        yield staging
    except BaseException:
        shutil.rmtree(target if is_new else staging)
        raise
    paths = sorted(staging.iterdir(), key=lambda path: path.name in _CONFIGS)
    for path in staging.glob("*.safetensors"):  # The library lets only their owner read them.
        shutil.copymode(paths[-1], path)
    _remove(_files_of_a_model(target))
    for path in paths:
        path.replace(target / path.name)
    staging.rmdir()


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
