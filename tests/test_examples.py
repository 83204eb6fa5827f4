"""A few steps of each example, as a user would run it."""

import json
import re

import pytest

from helpers import TESTS, run_python
from tiny import shallow_smollm2

EXAMPLES = TESTS.parent / "examples"


def figures(pattern, output):
    return [float(number) for number in re.findall(pattern, output)]


@pytest.mark.slow
def test_quickstart_survives_what_ruins_the_unguarded_run(tmp_path):
    output = run_python(EXAMPLES / "quickstart.py", "--steps=100", cwd=tmp_path)
    assert figures(r"([\d.]+) guarded, nan unguarded", output)[0] < 3.5
    assert (tmp_path / "out" / "quickstart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_sharded():
    output = run_python(EXAMPLES / "sharded.py", "--steps=52")
    before, after = figures(r"([\d.]+) (?:before|after)", output)
    assert after < before - 1 and "1 NONFINITE" in output and "fsdp on a mesh of data=" in output


@pytest.mark.slow
def test_ppo():
    before, after = figures(
        r"Mean return \w+: ([\d.]+)", run_python(EXAMPLES / "ppo_cartpole.py", "--rollouts=6")
    )
    assert after > 3 * before


@pytest.mark.slow
def test_calculator_logs_its_training_and_both_evaluations(tmp_path):
    """What it learns takes minutes to show, and is in docs/benchmarks.md."""
    options = f"--model={shallow_smollm2(tmp_path / 'smollm2')}", "--steps=1", "--log=log.jsonl"
    output = run_python(EXAMPLES / "calculator.py", *options, cwd=tmp_path)
    lines = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    assert [x["kind"] for x in lines] == ["evaluation"] * 48 + ["training"] * 16 + [
        "evaluation"
    ] * 48
    assert "Answer 4, reward" in output and len(figures(r"([\d.]+) after", output)) == 2
