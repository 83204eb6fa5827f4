"""The file that says what a checkpoint holds, and shows that it was finished."""

import hashlib
import json
from typing import TypeAlias

from etils import epath

from maxengine._checkpoint.errors import CheckpointDamaged, CheckpointError, reporting_damage
from maxengine._numerics.norm import PyTree

FORMAT_VERSION = 4
MANIFEST = "manifest.json"

Manifest: TypeAlias = dict[str, PyTree]


def _digest(content: Manifest) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def sealed(manifest: Manifest) -> bytes:
    """Returns the file in today's format. Arrays of format 1 keep their kind of checksum."""
    content = {key: x for key, x in manifest.items() if key != "format_version"}
    content |= {"arrays_version": 1} if manifest.get("format_version") == 1 else {}
    header = {"format_version": FORMAT_VERSION, "sha256": _digest(content)}
    return json.dumps(header | content).encode()


def read_manifest(folder: epath.Path) -> Manifest:
    with reporting_damage(folder):
        text = (folder / MANIFEST).read_text()
    try:
        manifest = json.loads(text)
        digest, version = manifest.pop("sha256"), int(manifest.pop("format_version"))
        is_valid = version >= 1 and digest == _digest(manifest)
    except RecursionError:
        problem = "is nested far deeper than any that is written"
        raise CheckpointDamaged(f"{folder} is damaged ({MANIFEST} {problem}).") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointDamaged(f"{folder} is damaged ({MANIFEST} does not parse).") from error
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format version {version}, and this maxengine reads up to "
            f"{FORMAT_VERSION}. Upgrade maxengine."
        )
    if not is_valid:
        raise CheckpointDamaged(f"{folder} is damaged ({MANIFEST} fails its checksum).")
    return manifest | {"format_version": version}


def verified(folder: epath.Path) -> Manifest | None:
    """Returns the manifest, or None if it is known to be unusable. An outage raises."""
    try:
        return read_manifest(folder)
    except CheckpointError:
        return None


def run_in(manifest: Manifest) -> PyTree:
    """Returns the state of the run that wrote a checkpoint, or None if `fit` did not write it."""
    if "run" in manifest:
        return manifest["run"]
    extra = manifest["extra"]  # Formats 1 and 2 kept it here.
    fit = extra.get("fit") if isinstance(extra, dict) else None
    return {"fit": fit} if isinstance(fit, dict) and "data" in fit else None
