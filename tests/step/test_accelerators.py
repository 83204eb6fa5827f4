"""The step as XLA's real TPU compiler builds it. `make test-tpu` installs that, and runs these."""

import json
import os
import shlex

import pytest

from helpers import TESTS, V5E_4X4, in_loopback_namespace

pytestmark = pytest.mark.tpu
WEIGHTS = 4 * (4096 + 1) * 4096  # In the benchmark's dense model.


@pytest.fixture(scope="module")
def compiled():
    script = shlex.quote(str(TESTS.parent / "benchmarks" / "compiled" / "accelerators.py"))
    run = in_loopback_namespace(f"{os.environ['TPU_PYTHON']} {script} --json", timeout=900)
    assert run.returncode == 0, run.stderr[-4000:]
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.parametrize("strategy", ["one device", "ddp", "zero1", "fsdp"])
def test_the_guards_cost_no_memory_cycles_or_branches(compiled, strategy):
    ours, theirs = (compiled["steps"][strategy][key] for key in ("engine", "by hand"))
    assert 0 < ours["temporaries"] <= 1.05 * theirs["temporaries"]
    assert 0 < ours["cycles"] <= 1.02 * theirs["cycles"]
    assert ours["conditionals"] == 0 and ours["reduced"] <= theirs["reduced"] + 100


def test_reduce_once_takes_the_reductions_out_of_the_loop(compiled):
    found = compiled["features"]
    assert found["8 microbatches, ddp"]["reduced_in_loops"] >= WEIGHTS
    for strategy in "ddp", "zero1":
        once = found[f"with reduce_once, {strategy}"]
        assert once["reduced_in_loops"] == 0 < once["reduced"] < 1.1 * WEIGHTS
    assert once["scatters"] > 0


@pytest.mark.parametrize(("strategy", "shards"), [("one device", 1), ("fsdp", 4)])
def test_offloaded_moments_are_on_the_host(compiled, strategy, shards):
    found, weights = compiled["features"][f"offload_optimizer, {strategy}"], 4 * WEIGHTS / shards
    assert found["host"] == pytest.approx(2 * weights, rel=0.01)
    assert found["arguments"] == pytest.approx(weights, rel=0.03)


def test_on_real_slices_hosts_load_the_same_part_exactly_if_they_hold_the_same_rows(compiled):
    assert [pod["hosts"] for pod in compiled["pods"][:2]] == list(V5E_4X4.values())
    assert len(compiled["pods"]) == 6
    for pod in compiled["pods"]:
        parts = sorted({(index, count, tuple(rows)) for index, count, rows in pod["parts"]})
        assert [part[:2] for part in parts] == [(i, len(parts)) for i in range(len(parts))]
        assert sorted(row for part in parts for row in part[2]) == list(range(len(pod["hosts"])))
