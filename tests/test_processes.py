"""Real processes: killed, out of disk, and two at once."""

import json
import shlex
import subprocess
import sys
import time

import numpy as np
import pytest

from helpers import (
    MLP,
    TESTS,
    assert_same_bits,
    make_batch,
    make_engine,
    make_run,
    run_python,
    snapshot,
    train,
)


@pytest.mark.slow
def test_a_run_killed_ten_times_ends_as_one_never_killed(tmp_path):
    steps, rng, starts = 400, np.random.default_rng(0), []
    command = [sys.executable, "child.py", "fit", str(tmp_path), str(steps)]
    for _ in range(10):
        with subprocess.Popen(command, cwd=TESTS, stdout=subprocess.PIPE) as child:
            starts.append(int(child.stdout.readline()))
            for _ in range(rng.integers(5, 25)):
                child.stdout.readline()
            time.sleep(rng.uniform(0, 0.05))
            child.kill()
        assert child.returncode == -9
    run_python(*command[1:])
    assert starts == sorted(starts) and starts[-1] > 1
    (engine, batches), resumed = make_run(steps), make_run(0)[0]
    train(engine, batches)
    resumed.restore(tmp_path)
    assert_same_bits(snapshot(resumed), snapshot(engine))


def test_a_disk_that_takes_no_more_fails_the_save_and_keeps_the_last_step(tmp_path):
    output = run_python("child.py", "full_disk", tmp_path)
    assert "Step 1 could not be saved" in output and output.endswith("restored 0\n")


def in_loopback_namespace(script, timeout):
    """gloo cannot be told which address to listen on, so it gets none but loopback."""
    setup = "ip link set lo up && hostname localhost || exit 1"
    namespaces = ["--user", "--map-root-user", "--net", "--uts", "--pid", "--kill-child"]
    command = ["unshare", *namespaces, "sh", "-c", f"{setup}; {script}"]
    return subprocess.run(command, cwd=TESTS, capture_output=True, text=True, timeout=timeout)


def test_two_processes_train_skip_save_and_stop_together(tmp_path):
    try:
        in_loopback_namespace("true", 30).check_returncode()
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"No loopback-only network namespace can be made here: {error}")
    child = shlex.join([sys.executable, "child.py", "one_of_two", str(tmp_path)])
    logs = [tmp_path / f"{index}.log" for index in range(2)]
    starts = [f"{child} {i} >{shlex.quote(str(log))} 2>&1 &" for i, log in enumerate(logs)]
    in_loopback_namespace(" ".join([*starts, "wait"]), 300)
    outputs = [log.read_text() for log in logs]
    results = [[x for x in text.splitlines() if x.startswith('{"skipped"')] for text in outputs]
    assert all(results) and results[0] == results[1], "\n".join(outputs)
    result = json.loads(results[0][0])
    assert result["skipped"] == [False, True, False]
    assert result["preempted"] and 5 <= result["stopped_at"] < 2000
    assert [text.count("Skipped step 2") for text in outputs] == [1, 0]

    engine = make_engine(MLP(dropout=0.1))
    engine.restore(tmp_path / "trained")
    np.testing.assert_allclose(engine.evaluate([make_batch()])["loss"], result["loss"], rtol=1e-5)
