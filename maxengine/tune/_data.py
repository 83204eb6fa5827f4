"""Finds the data and the functions that a command line names."""

import glob
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maxengine.pretrained.data.columns import USE_CONVERT, fields_of
from maxengine.pretrained.data.forms import example_in
from maxengine.pretrained.data.records import FORMATS, Source, format_of
from maxengine.pretrained.data.tags import with_tags
from maxengine.tune._options import Function

USERS_MODULE = "_maxengine_user_"  # The start of the name of each file that `function_of` runs.
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_NOT_FOR_TRAINING = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


def names_in(data: Any) -> list[str]:
    """Returns the names that `data` consists of, or none if it holds examples."""
    given = list(data) if isinstance(data, list | tuple) else [data]
    if not all(isinstance(x, str | os.PathLike) for x in given):
        return []
    names = [os.path.expanduser(x) for x in given]
    # Several strings may be prompts, and are names only if they all look like files.
    are_files = all(os.path.exists(x) or format_of(x) in FORMATS for x in names)
    return names if len(names) == 1 or are_files else []


def source_of(data: Any) -> Source:
    """Returns what `chat_batches` and `rollouts` read."""
    if not (names := names_in(data)):
        return data
    if len(names) == 1 and (found := _data_set(names[0])) is not None:
        return found
    files = [file for name in names for file in _files_of(name)]
    return files[0] if len(files) == 1 else files


def _files_of(name: str) -> list[Path]:
    if os.path.isdir(name):
        files = _data_files(glob.glob(os.path.join(glob.escape(name), "**"), recursive=True))
        for file in files:
            if _NOT_FOR_TRAINING.search(os.path.relpath(file, name).lower()):
                raise ValueError(
                    f"{file} seems to be for evaluation, and would be trained on with the rest of "
                    f"{name}. Pass the files to train on, or a pattern for them."
                )
    else:
        files = (
            [Path(name)] if os.path.exists(name) else _data_files(glob.glob(name, recursive=True))
        )
    if not files:
        raise FileNotFoundError(
            f"There is no data at {name}. Pass a file, or a folder or a pattern with files that "
            f"end in one of {', '.join(FORMATS)}."
        )
    return files


def _data_files(names: list[str]) -> list[Path]:
    return [Path(x) for x in sorted(names) if format_of(x) in FORMATS and os.path.isfile(x)]


def _data_set(name: str) -> Source | None:
    """Returns the training split of a data set on the Hub, or of one that `datasets` has saved."""
    is_saved = any(Path(name, x).is_file() for x in ("dataset_dict.json", "state.json"))
    # A mistyped path under a folder that is here must not fetch a stranger's data.
    is_remote = _HUB_NAME.fullmatch(name) and not os.path.exists(os.path.dirname(name))
    if not (is_saved or (is_remote and format_of(name) not in FORMATS)):
        return None
    if importlib.util.find_spec("datasets") is None:
        raise ImportError(f"{name} is no data file. To read it as a data set: pip install datasets")
    import datasets

    found = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name)
    if not isinstance(found, datasets.DatasetDict):
        return found
    if "train" not in found:
        raise ValueError(
            f'{name} has the splits {list(found)}, and no "train". Save one with to_parquet, and '
            "pass that file."
        )
    return found["train"]


def function_of(option: str, given: Function, *arguments: str) -> Callable[..., Any]:
    """Returns a function as it is, or the one that "file.py:function" names."""
    if not isinstance(given, str):
        return given
    file, _, name = given.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not (path.suffix == ".py" and path.is_file()):
        raise FileNotFoundError(f"{option}={given!r} names no Python file. Pass file.py:function.")
    sys.path.append(str(path.parent))  # As a script can, it may import the files beside it.
    spec: Any = importlib.util.spec_from_file_location(USERS_MODULE + option, path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise ValueError(f"{file} defines no {name!r}. Pass the name of one of its functions.")
    if inspect.isfunction(found := getattr(module, name)):
        try:
            inspect.signature(found).bind(*arguments)
        except TypeError:
            raise TypeError(f"{given} must be a function of ({', '.join(arguments)}).") from None
    return found


def reference_in(example: Any) -> str:
    """Returns an example's "answer", or else the answer that SFT would learn from it."""
    example = with_tags(example, lambda image: 1).record  # This leaves only text.
    answer = fields_of(example).get("answer") if isinstance(example, dict) else None
    if answer is None:
        try:
            answer = example_in(example).conversations[0].messages[-1]["content"]
        except ValueError:
            answer = ""
    if not isinstance(answer, str | int | float) or not _normalised(str(answer)):
        raise ValueError(
            'It has no answer to match. Give it an "answer", pass a reward as file.py:function, '
            f"or {USE_CONVERT}."
        )
    return str(answer)


def _normalised(text: str) -> str:
    return text.rpartition("</think>")[2].strip().removesuffix(".").casefold()


def exact_match(example: Any, answer: str) -> float:
    """A reward of 1 for the example's own answer, apart from thinking, case and a last full stop.

    >>> exact_match({"prompt": "The capital of Peru?", "answer": "Lima"}, "<think>Hm</think> lima.")
    1.0
    >>> exact_match({"prompt": "The capital of Peru?", "answer": "Lima"}, "Not Lima.")
    0.0
    """
    return float(_normalised(answer) == _normalised(reference_in(example)))
