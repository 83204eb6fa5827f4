"""Where a call of `fit` starts: afresh, from a checkpoint, or where the last call stopped.

The rules' numbers are those of docs/runs.md. Whatever is refused here is refused before the engine
or the directory has been touched.
"""

import dataclasses
from collections.abc import Iterator

import jax

from maxengine._checkpoint.checkpointer import Checkpointer, run_in
from maxengine._checkpoint.errors import CheckpointDamaged, CheckpointError
from maxengine._checkpoint.manifest import Manifest
from maxengine._checkpoint.reading import Reader, available_steps, first_that_loads
from maxengine._core import Core
from maxengine._loop import settings
from maxengine._loop.cursor import Cursor, Position
from maxengine._loop.health import Health
from maxengine._loop.plan import Plan, split_step
from maxengine._loop.run import Run
from maxengine._loop.run_state import RunState
from maxengine._runtime.processes import gather


class Start:
    """Finds the run that a call belongs to, and readies the engine and the data for it.

    Attributes:
      run: The result.
      is_replay: Whether the run has long passed this call, which then only restores.
      notes: What to tell of it, as "resume" events.
    """

    def __init__(self, engine: Core, plan: Plan, last: Run | None) -> None:
        self._engine, self._plan, self._last = engine, plan, last
        self._step = _step_of(engine)
        self.is_replay = False
        self.notes: list[str] = []
        if plan.checkpoints is None:
            self.run = self._without_a_directory()
            return
        checkpointer = engine._checkpointers[plan.checkpoints.directory]
        self.run = self._in_directory(checkpointer)
        checkpointer.run = self.run
        engine._checkpointers.leave_all_but(checkpointer)

    def _without_a_directory(self) -> Run:
        """Rule 9: the same batches go on where they stopped, unless they were used up."""
        run, plan = self._last, self._plan
        if run is None or run.checkpointer is not None or run.cursor.batches is not plan.batches:
            return self._new_run(None)
        run.cursor = self._cursor_at(run.state.position, run)
        if run.state.is_open or plan.has_reached(self._step) or not self._is_used_up(run):
            return run
        return self._new_run(None)

    def _is_used_up(self, run: Run) -> bool:
        position, (_, epochs) = run.state.position, run.state.aim
        if epochs is None or position.epoch + 1 < epochs:
            return False
        # until_step may have come just at the end of the data, before that was seen.
        return position.ended or not all(gather(bool(run.cursor.peek(1))))

    def _new_run(self, checkpointer: Checkpointer | None) -> Run:
        state = RunState(began=self._step, health=Health(vouched=self._step))
        state.settings = {**settings.coefficients_of(self._engine)}
        if self._last is not None:  # What the engine has gained counts, in whichever run it did.
            state.health.start = self._last.state.health.start
        cursor = Cursor(self._plan.batches, state.position, is_saved=checkpointer is not None)
        return Run(state, checkpointer, cursor)

    def _in_directory(self, checkpointer: Checkpointer) -> Run:
        """Rule 4: who wins, the engine or the directory."""
        live = checkpointer.run if isinstance(checkpointer.run, Run) else None
        latest = _latest(checkpointer)
        if latest is None:
            if live is not None and checkpointer.held is None:  # None of its saves has succeeded.
                return self._go_on(live)
            return self._in_empty_directory(checkpointer)
        saved = self._run_of(latest)
        self.is_replay = saved.is_beyond(self._plan, latest["step"])
        if live is not None and live.was_replayed:
            return self._restore(checkpointer, live)
        if checkpointer.holds(latest) and self._step >= latest["step"]:
            if self.is_replay and self._step == latest["step"]:
                return self._restore(checkpointer, live)
            if live is not None:
                return self._go_on(live)
            run = self._adopt(checkpointer, latest)
            run.note_arrays(self._engine)
            return run
        has_gone_back = checkpointer.held is not None and checkpointer.held["step"] < latest["step"]
        if self._step in (0, saved.began) and not (has_gone_back and live is None):
            return self._restore(checkpointer, None)
        root = checkpointer.store.root
        raise CheckpointError(
            f"{root} holds a run at step {latest['step']}, and this engine, at step {self._step}, "
            f"does not come from there, so one would replace the other. To resume the run, call "
            f"engine.restore({str(root)!r}) first. To go on with this engine, pass a new "
            f"directory, with fork_from='{root}/<step>' to keep that step's place in the data."
        )

    def _go_on(self, run: Run) -> Run:
        run.cursor = self._cursor_at(run.state.position, run)
        return run

    def _run_of(self, manifest: Manifest) -> RunState:
        """Returns a checkpoint's run. One that `save` wrote outside any starts a run there."""
        saved, step = run_in(manifest), manifest["step"]
        if saved is None:
            return RunState(began=step, health=Health(vouched=step))
        state = RunState.from_json(saved)
        if "fit" in saved and self._plan.has_used_up(state.position.epoch):
            raise CheckpointError(
                f"This run is in its pass number {state.position.epoch + 1} over some data, each "
                "of which was a call of fit. Make them one call with epochs=, whose batches may "
                "be a function of the epoch. It then resumes where the run stopped."
            )
        return state

    def _adopt(
        self, checkpointer: Checkpointer, manifest: Manifest, live: Run | None = None
    ) -> Run:
        """Returns the run of a checkpoint, with the data at its position."""
        state = self._run_of(manifest)
        cursor = self._cursor_at(state.position, live or self._last)
        checkpointer.interim = {manifest["step"]} if state.is_interim else set()
        checkpointer.files, state.is_interim = {}, False
        self.notes.append(f"Resumed from step {manifest['step']} in {checkpointer.store.root}.")
        return Run(state, checkpointer, cursor)

    def _restore(self, checkpointer: Checkpointer, live: Run | None) -> Run:
        engine = self._engine
        script = settings.coefficients_of(engine)
        restoration = engine._verify(checkpointer, None)
        run = self._adopt(checkpointer, restoration.manifest, live)
        # The latest step may have turned out to be damaged, and this one is earlier.
        self.is_replay = run.state.is_beyond(self._plan, restoration.manifest["step"])
        if live is not None:
            run.overrides = live.overrides
        elif not checkpointer.holds(restoration.manifest):
            run.overrides = settings.differences(script, run.state.settings)  # type: ignore[arg-type,assignment]
        engine._become(checkpointer, restoration)
        run.note_arrays(engine)
        self._override(run)
        return run

    def _override(self, run: Run) -> None:
        """Rule 5. In a replay, a coefficient that has moved since the start was set on purpose."""
        first = run.state.settings
        if self.is_replay:
            now = settings.coefficients_of(self._engine)
            run.overrides = {n: x for n, x in run.overrides.items() if now.get(n) == first[n]}
        settings.set_coefficients(self._engine, run.overrides)
        if not self.is_replay:
            self.notes += [
                settings.describe_change(n, first[n], x) for n, x in run.overrides.items()
            ]
            first |= run.overrides
            run.overrides = {}

    def _in_empty_directory(self, checkpointer: Checkpointer) -> Run:
        assert self._plan.checkpoints is not None
        checkpointer.held, checkpointer.files = None, {}
        if self._plan.checkpoints.fork_from is None:
            return self._new_run(checkpointer)
        directory, step = split_step(self._plan.checkpoints.fork_from)
        return self._fork(checkpointer, self._engine._checkpointers[directory], step)

    def _fork(self, checkpointer: Checkpointer, parent: Checkpointer, step: int) -> Run:
        """Rule 6: a branch starts from another run's checkpoint, and leaves that run alone."""
        engine, script = self._engine, settings.coefficients_of(self._engine)
        restoration = engine._verify(parent, step)
        theirs = self._run_of(restoration.manifest)
        is_there = parent.holds(restoration.manifest) and self._step >= step
        is_fresh = self._step in (0, theirs.began)
        if not (is_there or is_fresh or engine._checkpointers.holds_step(self._step)):
            raise CheckpointError(
                f"fork_from would replace this engine, whose step {self._step} is not saved "
                "anywhere. Save it first, or fork with a new engine."
            )
        state = RunState(began=self._step, position=theirs.position, callbacks=theirs.callbacks)
        state.health, state.settings = theirs.health, theirs.settings
        state.health.reopen()
        run = Run(state, checkpointer, self._cursor_at(state.position, self._last))
        if not is_there:
            engine._become(parent, restoration)
        self.notes.append(f"Forked from step {step} in {parent.store.root}.")
        if is_fresh:
            run.overrides = settings.differences(script, theirs.settings)  # type: ignore[arg-type,assignment]
            self._override(run)
        run.note_arrays(engine)
        state.settings |= script
        return run

    def _cursor_at(self, position: Position, last: Run | None) -> Cursor:
        """Rule 2: returns to a position. With a directory, the data must be the run's."""
        batches, checkpoints = self._plan.batches, self._plan.checkpoints
        verify = checkpoints is not None and checkpoints.check_data
        if last is not None and last.cursor.batches is batches:
            cursor, is_iterator = last.cursor, isinstance(batches, Iterator)
            is_there = _place(cursor.position) == _place(position) and cursor.is_saved == bool(
                checkpoints
            )
            has_failed = any(gather(cursor.has_failed))
            if is_there and (is_iterator or not has_failed):
                cursor.position = position
                return cursor
            verify = verify and not is_there  # It is the run's own loader, started over.
        if last is not None and last.state.position is position:
            last.cursor.bookmark()
        cursor = Cursor(batches, position, is_saved=checkpoints is not None)
        cursor.seek(verify=verify, run=checkpoints and checkpoints.directory)
        return cursor


def _place(position: Position) -> tuple[int, int, bool]:
    return dataclasses.astuple(position)[:3]


def _step_of(engine: Core) -> int:
    """An engine from `nnx.eval_shape`, or one whose state a failed step took, counts as new."""
    step = engine.step.get_raw_value()
    if isinstance(step, jax.ShapeDtypeStruct) or engine._host.is_lost:
        return 0
    return int(step)


def _latest(checkpointer: Checkpointer) -> Manifest | None:
    """Returns the manifest of the latest step that is not known to be damaged."""
    store = checkpointer.store
    steps = available_steps(store)
    for step in reversed(steps):
        if step not in checkpointer.damaged:
            try:
                return Reader(store, step).manifest
            except CheckpointDamaged:
                checkpointer.damaged.add(step)
    if not steps:
        return None
    return first_that_loads(store, None, lambda reader: reader.manifest)  # It says what is wrong.
