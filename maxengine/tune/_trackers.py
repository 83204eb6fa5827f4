"""Opens a job's run in a tracker, or the same run again after a restart."""

import contextlib
import importlib
import importlib.util
import os
import typing
from collections.abc import Callable, Iterator

from maxengine.tune._folder import Folder
from maxengine.tune._options import Tracker

_PROJECT = "maxengine"


def check_is_installed(tracker: str) -> None:
    if tracker not in (known := typing.get_args(Tracker)):
        raise ValueError(f"track={tracker!r} is unknown. Pass one of {', '.join(known)}.")
    if importlib.util.find_spec(tracker) is None:
        raise ImportError(f"track={tracker!r} needs that package: pip install {tracker}")


@contextlib.contextmanager
def tracking(tracker: str, folder: Folder) -> Iterator[Callable[..., object]]:
    """Yields the tracker's function of `(row, step=step)`. Its own variables say where it sends."""
    library, facts = importlib.import_module(tracker), folder.facts
    name, settings = f"{folder.path.name}-{facts['id']}", facts["settings"]
    if tracker == "mlflow":
        with library.start_run(facts.get("mlflow"), run_name=name) as run:
            if "mlflow" not in facts:
                folder.note(mlflow=run.info.run_id)
                library.log_params(settings)
            yield library.log_metrics
        return
    options = {"id": facts["id"], "dir": folder.path} if tracker == "wandb" else {}
    project = os.environ.get(f"{tracker.upper()}_PROJECT", _PROJECT)
    library.init(project=project, name=name, config=settings, resume="allow", **options)
    try:
        yield library.log
    finally:
        library.finish()
