"""Questions and answers made from the standard library's docstrings, as data to tune on."""

import importlib
import inspect

MODULES = """
ast base64 bisect calendar cmath codecs collections copy csv datetime decimal difflib fnmatch
functools gc glob gzip heapq inspect io itertools json locale logging math mimetypes operator os
os.path pickle platform pprint random re secrets shlex shutil signal socket statistics string
struct subprocess sys tempfile textwrap threading time traceback types unicodedata uuid zlib
"""


def questions() -> list[tuple[str, str]]:
    """Returns a question about each function, with the first sentence of its docstring."""
    by_answer = {}  # Aliases share a docstring, and would leak into the held-out part.
    for module in MODULES.split():
        for name, fn in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            summary = " ".join((inspect.getdoc(fn) or "").split("\n\n")[0].split())
            is_sentence = summary.endswith(".") and summary[:1].isupper() and "(" not in summary
            if is_sentence and 20 <= len(summary) <= 70 and not name.startswith("_"):
                by_answer[summary] = f"What does {module}.{name} do?"
    return [(question, answer) for answer, question in by_answer.items()]
