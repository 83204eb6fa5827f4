"""Where a call of `fit` starts, in a live engine and in a new one."""

import itertools
import json
import signal

import datasets
import grain
import numpy as np
import optax
import pytest
from flax import nnx

from helpers import (
    Weights,
    assert_same_bits,
    at,
    dictated,
    dot,
    make_batches,
    make_engine,
    snapshot,
    steps_in,
)
from maxengine import CheckpointError, Checkpoints


def counter(**options):
    """An engine whose history's "loss" lists the batches of `numbered` that it used."""
    return make_engine(Weights(), optax.inject_hyperparams(optax.sgd)(1.0), dot, **options)


def numbered(*numbers):
    return [dictated(loss=-n) for n in range(*numbers)]


def used(history):
    return (-history["loss"]).astype(int).tolist()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_a_live_engine_keeps_its_edits(tmp_path):
    engine, checkpoints = counter(), Checkpoints(tmp_path, every=5, max_rollbacks=1)
    engine.fit(numbered(20), until_step=10, checkpoints=checkpoints)
    engine.model.w[0] = 100.0
    engine.optimizer.opt_state.hyperparams["learning_rate"][...] = 2.0
    assert used(engine.fit(numbered(20), checkpoints=checkpoints)) == list(range(10, 20))
    assert engine.model.w[...] == 80


def test_other_data_is_used_whole_and_a_restarted_script_finds_its_place(tmp_path):
    def script(until_step):
        engine, options = counter(), {"checkpoints": Checkpoints(tmp_path, every=4)}
        parts = numbered(10), numbered(10), numbered(100, 115)
        return [used(engine.fit(part, until_step=until_step, **options)) for part in parts]

    assert script(23) == [list(range(10)), list(range(10)), [100, 101, 102]]
    assert script(None) == [[], [], list(range(103, 115))]


@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.parametrize("again", ["the same list", "an equal list", "an iterator"])
def test_after_ctrl_c_the_same_fit_goes_on(tmp_path, saves, again):
    engine, data = counter(), iter(numbered(10)) if again == "an iterator" else numbered(10)
    options = {"checkpoints": Checkpoints(tmp_path, every=5) if saves else None}
    with pytest.raises(KeyboardInterrupt):
        engine.fit(data, callbacks=[at(8, ctrl_c)], **options)
    history = engine.fit(numbered(10) if again == "an equal list" else data, **options)
    assert used(history) == [8, 9] and history["step"].tolist() == [9, 10]


class Interrupting:
    """An iterator that gets Ctrl-C as it is about to yield some of its batches."""

    def __init__(self, count, *places):
        self.batches, self.places = numbered(count)[::-1], list(places)

    def __iter__(self):
        return self

    def __next__(self):
        if self.batches and -self.batches[-1]["loss"][0] in self.places:
            self.places.pop(0)
            ctrl_c()
        if not self.batches:
            raise StopIteration
        return self.batches.pop()


@pytest.mark.parametrize("steps_per_call", [1, 2])
def test_each_batch_is_used_once_however_the_loop_is_interrupted(tmp_path, steps_per_call):
    def loss(model, batch):
        if traces and traces.pop():  # While the step compiles, with a batch in hand.
            ctrl_c()
        return dot(model, batch)

    traces, options = [], {"checkpoints": Checkpoints(tmp_path, every=99)}
    make_engine(Weights(), loss_fn=dot).fit(numbered(12), until_step=5, **options)
    engine, data, seen = make_engine(Weights(), loss_fn=loss), Interrupting(12, 0, 3, 8), []
    traces.append(True)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            engine.fit(data, steps_per_call=steps_per_call, **options)
        seen += used(engine.last_history)
    assert seen + used(engine.fit(data, **options)) == list(range(5, 12))


def test_until_step_without_checkpoints_starts_a_list_again():
    engine, data = counter(), numbered(5)
    assert [used(engine.fit(data, until_step=end)) for end in (2, 4)] == [[0, 1], [0, 1]]


def test_a_resume_says_so_and_names_the_settings_that_differ(tmp_path, warnings_of):
    def run(rate=1.0, beta=0.1, **options):
        engine = make_engine(Weights(), optax.inject_hyperparams(optax.sgd)(rate), dot, **options)
        engine.beta, engine.total = nnx.Variable(beta), nnx.Variable(0.0)
        callbacks = [at(1, lambda: engine.total.set_value(7.0))]  # Not a setting: it moves.
        engine.fit(numbered(3), checkpoints=Checkpoints(tmp_path, every=9), callbacks=callbacks)
        return engine

    run(), run()
    [resumed] = warnings_of()
    assert resumed.startswith("Resumed from step 3 in")
    engine = run(rate=0.5, beta=0.25, clip_norm=2.0)
    assert engine.beta.get_value() == np.float32(0.1) and engine.clip_norm == 2
    clip, rate, beta, _ = warnings_of()[1:]
    assert "clip_norm=None" in clip and "this script's 2.0" in clip
    assert "is 0.5 in this script" in rate and "saved 1." in rate and "['learning_rate'][" in rate
    assert "beta is 0.25" in beta and "saved 0.1" in beta and "engine.restore(" in beta


def test_restoring_by_hand_lets_a_setting_change_and_resumes_the_data(tmp_path):
    checkpoints = Checkpoints(tmp_path, every=2, keep=None)
    counter().fit(numbered(8), until_step=6, checkpoints=checkpoints)
    (engine := counter()).restore(tmp_path, step=4)
    engine.optimizer.opt_state.hyperparams["learning_rate"][...] = 10.0
    assert used(engine.fit(numbered(8), until_step=5, checkpoints=checkpoints)) == [4]
    assert engine.model.w[...] == -14 and steps_in(tmp_path) == [2, 4, 5]


def shuffled(seed):
    dataset = grain.MapDataset.source(numbered(9)).shuffle(seed=seed)
    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: numbered(9), lambda: numbered(1, 10)),
        (lambda: numbered(9), lambda: iter(numbered(1) + numbered(8, 0, -1))),
        (lambda: shuffled(1), lambda: shuffled(2)),
    ],
    ids=["other", "reordered", "grain"],
)
def test_a_resume_on_other_data_warns(tmp_path, first, second, warnings_of):
    for data, end in (first, 3), (first, 4), (second, 5):
        counter().fit(data(), until_step=end, checkpoints=Checkpoints(tmp_path, every=9))
    assert ["in another order" in warning for warning in warnings_of()] == [False, True]


STATE = {"at": (np.int64(2), [2**70, None]), 3: np.arange(4, dtype=np.uint8), "raw": b"\xff"}


@pytest.mark.parametrize("names", ["get_state set_state", "state_dict load_state_dict"])
def test_a_loaders_state_comes_back_as_it_was(tmp_path, names):
    class Loader:
        start, given = 0, None

        def __iter__(self):
            for index in range(self.start, 6):
                self.next = index + 1
                yield dictated(loss=-index)

    def give(self, state):
        self.start, self.given = state.pop("next"), self.given or state

    getter, setter = names.split()
    setattr(Loader, getter, lambda self: STATE | {"next": getattr(self, "next", 0)})
    setattr(Loader, setter, give)
    checkpoints, loader = Checkpoints(tmp_path, every=9), Loader()
    counter().fit(Loader(), until_step=4, checkpoints=checkpoints)
    assert used(counter().fit(loader, checkpoints=checkpoints)) == [4, 5]
    assert repr(loader.given) == repr(STATE)


def test_a_streaming_hugging_face_dataset_resumes_and_then_starts_over(tmp_path, warnings_of):
    files = [str(tmp_path / f"{index}.jsonl") for index in range(3)]
    for file, batch in zip(files, make_batches(3), strict=True):
        rows = [{"x": x.tolist(), "y": float(y)} for x, y in zip(*batch.values(), strict=True)]
        with open(file, "w") as lines:
            lines.writelines(json.dumps(row) + "\n" for row in rows)

    def stream():
        options = {"streaming": True, "cache_dir": str(tmp_path / "cache")}
        return datasets.Dataset.from_json(files, **options).batch(4)

    checkpoints, data = Checkpoints(tmp_path / "run", every=99), stream()
    make_engine().fit(stream(), until_step=5, checkpoints=checkpoints)
    engine, plain = make_engine(), make_engine()
    assert [len(engine.fit(data, checkpoints=checkpoints)) for _ in range(2)] == [7, 12]
    plain.fit(2 * list(stream()))
    assert_same_bits(snapshot(engine), snapshot(plain))
    assert len(warnings_of()) == 1 and "order" not in warnings_of()[0]


def test_a_warm_up_without_checkpoints_is_no_part_of_the_run(tmp_path):
    def script(until_step):
        (engine := counter()).fit(numbered(2))
        checkpoints = Checkpoints(tmp_path, every=9)
        return used(engine.fit(numbered(6), until_step=until_step, checkpoints=checkpoints))

    assert [script(4), script(None)] == [[0, 1], [2, 3, 4, 5]]


def test_calls_that_share_one_source_resume_in_the_right_place(tmp_path):
    def script(until_step):
        engine, source = counter(), iter(numbered(8))
        options = {"until_step": until_step, "checkpoints": Checkpoints(tmp_path, every=9)}
        return [used(engine.fit(itertools.islice(source, 4), **options)) for _ in range(2)]

    assert [script(6), script(None)] == [[[0, 1, 2, 3], [4, 5]], [[], [6, 7]]]


def test_an_engine_that_is_behind_its_directory_deletes_nothing_there(tmp_path):
    engine, checkpoints = counter(), Checkpoints(tmp_path / "run", every=3)
    engine.save(tmp_path / "other")
    engine.fit(numbered(9), checkpoints=checkpoints)
    engine.restore(tmp_path / "other")
    engine.fit(numbered(2), checkpoints=checkpoints)
    engine.fit(numbered(20, 23), checkpoints=checkpoints)
    engine.step[...] = 0
    with pytest.raises(CheckpointError, match="which is later"):
        engine.fit(numbered(2), checkpoints=checkpoints)
    assert steps_in(tmp_path / "run") == [6, 9, 12]


class Resetting:
    """An iterator that starts another epoch when it is asked after its end."""

    def __init__(self, extra=None):
        self.next, self.extra = 0, extra

    def __iter__(self):
        return self

    def __next__(self):
        self.next = (self.next + 1) % 7
        if not self.next:
            raise StopIteration
        return dictated(loss=1 - self.next)

    def state_dict(self):
        return {"next": self.next, "extra": self.extra}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize(("steps_per_call", "extra"), [(1, None), (4, None), (1, object())])
def test_a_loader_that_resets_itself_gives_one_pass(tmp_path, steps_per_call, extra, warnings_of):
    options = {"checkpoints": Checkpoints(tmp_path, every=4), "steps_per_call": steps_per_call}
    runs = [used(counter().fit(Resetting(extra), **options)) for _ in range(2)]
    assert runs == [list(range(6)), []]
    assert ("without pickling" in warnings_of()[0]) == (extra is not None)


def test_until_step_at_the_end_of_a_generator_costs_no_epoch(tmp_path):
    engine, checkpoints = counter(), Checkpoints(tmp_path, every=9)
    for end in 4, 8:
        assert len(engine.fit(iter(numbered(4)), until_step=end, checkpoints=checkpoints)) == 4
