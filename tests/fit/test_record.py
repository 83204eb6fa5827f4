"""The record of a run, and what shows it: histories, plots, TensorBoard and callbacks."""

import errno
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from matplotlib import pyplot as plt
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import (
    Weights,
    at,
    counter,
    dictated,
    kickable_mse,
    kicked,
    make_engine,
    numbered,
    stacked,
)
from maxengine import CheckpointError, Checkpoints, Engine, History
from maxengine._history import record
from maxengine.callbacks import EarlyStopping, KeepBest, TensorBoard


class Counter:
    calls = 0

    def __call__(self, engine, metrics):
        self.calls += 1

    def get_state(self):
        return {"calls": self.calls}

    def set_state(self, state):
        self.calls = state["calls"]


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """A run with a skip, a restart and a rollback. Returns its folder and its last callback."""
    folder = tmp_path_factory.mktemp("eventful")

    def data(epoch):
        batches = kicked(100, {30: 1e3} if epoch else {})
        batches[9]["x"][0] = np.nan
        return batches

    def run(*callbacks):
        engine = make_engine(tx=optax.inject_hyperparams(optax.sgd)(0.05), loss_fn=kickable_mse)
        engine.fit(
            data,
            epochs=2,
            checkpoints=Checkpoints(folder / "run", every=50),
            eval_batches=kicked(1, {}),
            callbacks=[TensorBoard(folder / "logs"), *callbacks],
            on_damage="rollback",
        )

    with pytest.raises(OSError):
        run(Counter(), at(70, lambda: open(folder)))  # noqa: SIM115
    run(callback := Counter())
    return folder, callback


def test_the_record_spans_restarts_and_rollbacks(eventful):
    history = History.load(eventful[0] / "run")
    assert history["step"].tolist() == [*range(1, 138), *range(101, 164)]
    assert history["epoch"].tolist() == [0] * 100 + [1] * 100
    assert history["step"][np.isfinite(history["eval/loss"])].tolist() == [100, 163]
    kinds = [event[:2] for event in history.events]
    assert kinds == [(10, "skip"), (50, "resume"), (110, "skip"), (137, "rollback"), (163, "stop")]
    assert "Rolled back to step 100" in repr(history) and "epochs: 0 to 1" in repr(history)
    assert "37 steps short" in history.events[-1].message
    assert eventful[1].calls == 163  # It was saved and rolled back with the run.
    with pytest.raises(CheckpointError, match="no record of a run"):
        History.load(eventful[0] / "logs")


def test_tensorboard_has_every_column_and_no_abandoned_step(eventful):
    history, events = History.load(eventful[0] / "run"), EventAccumulator(str(eventful[0] / "logs"))
    assert set(events.Reload().Tags()["scalars"]) == set(history) - {"step"}
    latest = dict(zip(history["step"], np.float32(history["loss"]), strict=True))
    del latest[10]
    assert [(e.step, e.value) for e in events.Scalars("loss")] == list(latest.items())
    assert [e.step for e in events.Scalars("eval/loss")] == [100, 163]


def test_tensorboard_on_a_full_disk_warns_once_and_training_goes_on(
    tmp_path, monkeypatch, warnings_of
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tensorboardX.record_writer.RecordWriter.write", full)
    assert len(counter().fit(numbered(30), callbacks=[TensorBoard(tmp_path)])) == 30
    [warning] = warnings_of()
    assert "Training goes on" in warning


def test_plots_mark_events_smooth_and_show_labels_as_typed(eventful):
    history = History.load(eventful[0] / "run")
    figure = history.plot("loss", label="_cost in $ or $\\nope", smooth=5, log=True)
    history.plot("loss", axes=figure.axes, label="raw")
    figure.savefig(io.BytesIO())
    [axes] = figure.axes
    texts = [text.get_text() for text in axes.get_legend().get_texts()]
    assert texts[:4] == ["_cost in $ or $\\nope", "raw", "resume (1)", "rollback (1)"]
    smooth, raw = (line.get_ydata() for line in axes.lines)
    assert smooth[50] == pytest.approx(raw[46:51].mean()) and axes.get_yscale() == "log"
    assert smooth[136] == raw[136]  # After the rollback, no ruined loss is averaged in.
    plt.close(figure)


def test_vmapped_engines_get_a_curve_each():
    engines = nnx.vmap(lambda rate: counter(rate))(jnp.array([1.0, 2.0, 3.0]))
    batch = {"loss": np.float32([[1], [2], [3]]), "grad": np.ones((3, 1, 1), np.float32)}
    step = nnx.jit(nnx.vmap(Engine.train_step))
    history = History([step(engines, batch) for _ in range(2)])
    blocks = jax.tree.map(lambda x: x.swapaxes(0, 1), stacked([batch] * 3))
    history += History(nnx.jit(nnx.vmap(Engine.train_steps))(engines, blocks))
    assert history["loss"].tolist() == [[1, 2, 3]] * 5 and history["step"][:, 0].tolist() == [
        1,
        2,
        3,
        4,
        5,
    ]
    figure = history.plot("loss")
    assert [line.get_ydata()[0] for line in figure.axes[0].lines] == [1, 2, 3]
    plt.close(figure)


def test_arrays_in_aux_are_bounded_and_joining_copies_nothing(monkeypatch):
    monkeypatch.setattr(record, "ARRAY_BYTES", 10_000)
    engine = make_engine(Weights(), loss_fn=lambda m, x: (m.w[0], {"rows": x}))
    history = same = engine.fit([np.ones((1, 1000))] * 5)
    column = history._records[0].scalars["loss"]
    history += engine.fit([np.zeros((1, 1000))])
    assert [row is None for row in history["rows"]] == [True] * 4 + [False] * 2
    assert history is same and history._records[0].scalars["loss"] is column


def test_stacking_a_long_block_on_the_device_compiles_only_small_programs(monkeypatch):
    from maxengine._state import batch

    sizes = []
    for name in "_stack", "_concatenate":
        join = getattr(batch, name)
        monkeypatch.setattr(batch, name, lambda x, join=join: sizes.append(len(x)) or join(x))
    arrays = [jnp.asarray(np.float32([i])) for i in range(3200)]
    assert batch.stack(arrays)[:, 0].tolist() == list(range(3200)) and max(sizes) == 32


def test_watchers_start_afresh_in_a_new_run_and_an_old_best_is_refused(tmp_path):
    stop, best = EarlyStopping(patience=2), KeepBest(tmp_path)
    options = {"eval_batches": [dictated()], "eval_every": 1}
    assert [len(counter().fit(numbered(9), callbacks=[stop], **options)) for _ in "ab"] == [3, 3]
    counter().fit(numbered(2), callbacks=[best], **options)
    for callback in best, KeepBest(tmp_path):
        engine = counter()
        with pytest.raises(CheckpointError, match="best weights of another run"):
            engine.fit(numbered(2), callbacks=[callback], **options)
        assert engine.step[...] == 0


def test_an_evaluation_that_is_nan_is_named_and_costs_no_patience(warnings_of):
    options = {"eval_batches": [dictated(np.nan)], "eval_every": 1}
    assert len(counter().fit(numbered(4), callbacks=[EarlyStopping(patience=1)], **options)) == 4
    assert "eval/loss is nan" in warnings_of()[0]


def test_columns_join_across_their_blocks(monkeypatch):
    monkeypatch.setattr(record, "_BLOCK", 4)
    joined, expected = record.Record(), []
    for length in 3, 0, 1, 9, 4, 2:
        part = record.Record()
        for index in range(len(expected), len(expected) + length):
            part.append({"all": index} | ({"some": index} if index % 7 == 6 else {}))
            expected.append(index)
        joined.extend(part)
    assert joined.column("all").tolist() == expected
    assert np.flatnonzero(np.isfinite(joined.column("some"))).tolist() == [6, 13]
