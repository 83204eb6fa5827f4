"""Real processes: killed, out of disk, and two at once."""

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
    run_isolated,
    run_python,
    snapshot,
    steps_in,
    train,
)
from maxengine import CheckpointError, Checkpoints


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


@pytest.mark.slow
def test_a_disk_that_takes_no_more_fails_the_save_and_keeps_the_last_step(tmp_path):
    output = run_python("child.py", "full_disk", tmp_path)
    assert "Step 1 could not be saved" in output and output.endswith("restored 0\n")


@pytest.mark.slow
def test_two_processes_train_skip_save_and_stop_together(tmp_path):
    (result, other), outputs = run_isolated(tmp_path, "child.py", "one_of_two", processes=2)
    assert result == other
    assert result["skipped"] == [False, True, False]
    assert 5 <= result["stopped_at"] < 2000
    assert [text.count("Skipped step 2") for text in outputs] == [1, 0]

    engine = make_engine(MLP(dropout=0.1))
    engine.restore(tmp_path / "trained")
    np.testing.assert_allclose(engine.evaluate([make_batch()])["loss"], result["loss"], rtol=1e-5)


@pytest.mark.slow
def test_a_second_process_is_refused_until_the_first_is_gone(tmp_path):
    command = [sys.executable, "child.py", "fit", str(tmp_path), "3000"]
    engine = make_engine()
    with subprocess.Popen(command, cwd=TESTS, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            with pytest.raises(CheckpointError, match="Another process is saving"):
                engine.save(tmp_path, overwrite=True)
        finally:
            child.kill()
    engine, batches = make_run(3000)
    engine.fit(batches, until_step=100, checkpoints=Checkpoints(tmp_path, every=100))
    assert steps_in(tmp_path)[-1] == 100 and not (tmp_path / ".lock").exists()


@pytest.mark.slow
def test_ctrl_c_inside_save_lets_the_process_exit(tmp_path):
    assert run_python("child.py", "interrupted", tmp_path) == "interrupted 20\n"
    make_engine().restore(tmp_path)


@pytest.mark.slow
def test_checkpoints_on_gs_survive_a_kill_and_spare_the_users_objects(tmp_path):
    [result], _ = run_isolated(tmp_path, "bucket.py", "main")
    assert result == {
        "rotated": [6, 8],
        "after_the_kill": 8,
        "resumed": list(range(1, 13)),
        "bit_equal": True,
        "objects": ["10", "12", "6/config.json"],
        "arrays_of_step_12": 1,
        "fallback": 10,
        "record": list(range(1, 13)),
        "after_an_outage": [0],
        "reads_grow": False,
        "format_1": {"format": 1},
    }
