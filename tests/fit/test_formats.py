"""Runs that earlier releases left half-way. The fixtures must never be written again."""

import itertools
import shutil

import numpy as np
import pytest

from helpers import (
    DATA,
    OddEngine,
    at,
    counter,
    dictated,
    files_in,
    make_batches,
    saving,
    used,
    weight,
)
from maxengine import (
    CheckpointError,
    History,
)
from maxengine.callbacks import EarlyStopping


class Counting:
    next = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.next == 12:
            raise StopIteration
        self.next += 1
        return dictated(loss=1 - self.next, grad=self.next)

    def get_state(self):
        return {"next": self.next}

    def set_state(self, state):
        self.next = state["next"]


@pytest.mark.parametrize(("name", "epochs"), [("list", 1), ("stateful", 1), ("second_epoch", 2)])
def test_a_run_of_format_2_resumes_at_its_batch(tmp_path, name, epochs):
    shutil.copytree(DATA / "runs_v2" / name, tmp_path, dirs_exist_ok=True)
    data = Counting() if name == "stateful" else list(Counting())
    with pytest.raises(CheckpointError, match="not those of the run"):
        counter().fit(list(itertools.islice(Counting(), 1, None)), epochs=2, **saving(tmp_path))
    if epochs == 2:
        with pytest.raises(CheckpointError, match="one call with epochs="):
            counter().fit(data, **saving(tmp_path))
    engine = counter()
    assert used(engine.fit(data, epochs=epochs, **saving(tmp_path))) == list(range(5, 12))
    assert weight(engine) == -78 * epochs and len(History.load(tmp_path)) == 7


def test_early_stopping_of_format_2_keeps_its_count(tmp_path):
    shutil.copytree(DATA / "runs_v2" / "list", tmp_path, dirs_exist_ok=True)
    options = {"eval_batches": [dictated()], "eval_every": 1, **saving(tmp_path)}
    history = counter().fit(list(Counting()), callbacks=[EarlyStopping(patience=7)], **options)
    assert history["step"].tolist() == [6, 7, 8]


def copied(name, directory):
    shutil.copytree(DATA / "runs_v3" / name, directory, dirs_exist_ok=True)
    return saving(directory)


@pytest.mark.parametrize("name", ["list", "stateful", "in_evaluation"])
def test_a_run_of_format_3_resumes_at_its_batch_with_its_history(tmp_path, name):
    options, engine = copied(name, tmp_path), counter()
    with pytest.raises(CheckpointError, match="not those of the run"):
        counter().fit(list(Counting())[1:], **options)
    history = engine.fit(Counting() if name == "stateful" else list(Counting()), **options)
    assert used(history) == list(range(12)) and weight(engine) == -78
    assert [event.message for event in history.events if event.kind == "resume"] == [
        f"Resumed from step 5 in {tmp_path}."
    ]


def test_a_directory_that_several_calls_of_format_3_filled_resumes_as_one_call(tmp_path):
    """Its script added 1,000 to the weight after each of `fit(epochs=1)`, `2` and `3`."""
    options, engine = copied("several_calls", tmp_path), counter()
    before = files_in(tmp_path)
    for epochs in 1, 2:
        with pytest.raises(CheckpointError, match="make one call with epochs="):
            engine.fit(list(Counting()), epochs=epochs, **options)
    assert files_in(tmp_path) == before
    assert used(engine.fit(list(Counting()), epochs=3, **options)) == 3 * list(range(12))
    assert weight(engine) == 2000 - 3 * 78


def test_a_stop_and_a_patience_of_format_3_still_hold(tmp_path):
    options = copied("stopped", tmp_path / "stopped")
    assert [len(counter().fit(list(Counting()), until_step=n, **options)) for n in (9, 10)] == [
        5,
        10,
    ]
    options = copied("list", tmp_path / "list") | {"eval_batches": [dictated()], "eval_every": 1}
    assert (
        len(counter().fit(list(Counting()), callbacks=[EarlyStopping(patience=7)], **options)) == 8
    )


@pytest.mark.parametrize("version", [2, 3])
def test_a_run_rolls_back_to_a_checkpoint_of_an_earlier_format(tmp_path, version):
    shutil.copytree(DATA / f"runs_v{version}" / "list", tmp_path, dirs_exist_ok=True)
    engine = counter()
    ruin = at(7, lambda: engine.model.w.set_value(np.float32([np.nan])))
    history = engine.fit(list(Counting()), callbacks=[ruin], **saving(tmp_path, 7))
    assert "Rolled back to step 5" in repr(history) and weight(engine) == -78 + 6 + 7


def test_a_run_starts_from_a_checkpoint_of_format_1_which_stays_readable(tmp_path):
    shutil.copytree(DATA / "checkpoint_v1", tmp_path, dirs_exist_ok=True)
    assert OddEngine(2).fit(make_batches(1), **saving(tmp_path))["step"].tolist() == [3]
    assert OddEngine(2).restore(tmp_path, step=2) == {"format": 1}
