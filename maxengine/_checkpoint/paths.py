"""From what a user calls a directory to its store."""

import os
import re
from typing import TypeAlias

from etils import epath

from maxengine._checkpoint.bucket import Bucket
from maxengine._checkpoint.errors import CheckpointError
from maxengine._checkpoint.store import STEP, Store

PathLike: TypeAlias = str | os.PathLike[str]


def open_store(directory: PathLike) -> Store:
    """Returns the store at a path or a URL, or raises if no checkpoint can be kept there."""
    text = os.fspath(directory)
    if text.startswith(("gs:/", "/gs/")):  # pathlib drops one slash, and epath has its own form.
        store: Store = Bucket(epath.Path(re.sub("^gs:/+", "gs://", text)))
    elif re.match(r"[A-Za-z][\w+.-]+:/", text):
        raise CheckpointError(
            f"{directory} is a URL, and gs:// is the only kind that is supported. "
            "Pass that, or a path on a local or shared file system."
        )
    else:
        store = Store(epath.Path(os.path.realpath(os.path.expanduser(text))))
    root = store.root
    if re.search(r"\[.+\]", str(root)):
        raise CheckpointError(
            f"{root} has square brackets, which Orbax reads as a pattern, and it then "
            "loses arrays without an error. Pass a path without them."
        )
    if "\\" in str(root):
        raise CheckpointError(
            f"{root} has a backslash, which TensorStore reads as a separator, so its checkpoints "
            "could not be opened. Pass a path without one."
        )
    if root.exists() and not root.is_dir():
        raise CheckpointError(f"{root} is a file. Pass a directory for checkpoints.")
    if STEP.fullmatch(root.name) and store.is_ours(root):
        raise CheckpointError(
            f"{root} is a single step. Pass its parent, and step={root.name} to restore this one."
        )
    return store
