"""The one interface between `Engine` and the layers under it.

Those layers call the public methods that `EngineBase` declares. For everything else they hold a
`Handle`, so no other file reads an engine's private attributes.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from flax import nnx

from maxengine._host.binding import structure_of
from maxengine._host.causes import cause_of_skip
from maxengine._host.runner import Runner
from maxengine._numerics.metrics import StepMetrics
from maxengine._numerics.norm import PyTree
from maxengine._sharding.mesh import Placement
from maxengine._state.batch import Batch
from maxengine._state.graph import Graph, is_abstract
from maxengine._state.options import Options
from maxengine._step.skip_state import SkipState
from maxengine._step.structure import Structure


class EngineBase:
    """Declares what the lower layers use of an engine. `Engine` documents each name.

    Host state is kept in slots, where NNX does not look, so a copy of an engine starts with none.
    In attributes it would travel with every copy, and one engine could train another. In a weak
    table it would keep alive any engine whose `loss_fn` refers back to it.
    """

    __slots__ = ("_host", "_run")
    _host: Runner
    _run: PyTree
    _options: Options
    _placement: Placement
    _prepare: Callable[..., Batch]

    model: PyTree
    optimizer: nnx.Optimizer
    step: nnx.Variable
    skip_state: SkipState
    train_step: Callable[..., StepMetrics]
    train_steps: Callable[..., StepMetrics]
    evaluate: Callable[..., dict[str, PyTree]]
    explain_skip: Callable[..., str | None]
    loaded_modules: Callable[..., list[nnx.Pytree]]
    wait: Callable[..., None]

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __getattr__(self, name: str) -> object:
            if name in EngineBase.__slots__:
                object.__setattr__(self, name, Runner() if name == "_host" else None)
            return object.__getattribute__(self, name)


class Handle:
    """An engine's host state, and the operations on it. It holds no state of its own."""

    def __init__(self, engine: EngineBase) -> None:
        self.engine, self.runner = engine, engine._host

    @property
    def options(self) -> Options:
        return self.engine._options

    @property
    def placement(self) -> Placement:
        return self.engine._placement

    @placement.setter
    def placement(self, placement: Placement) -> None:
        self.engine._placement = placement  # type: ignore[misc]

    @property
    def last_run(self) -> PyTree:
        """The run of the last call of `fit`, or None."""
        return self.engine._run

    @last_run.setter
    def last_run(self, run: PyTree) -> None:
        self.engine._run = run

    def bind(self) -> Runner:
        """Returns the runner, after it has taken in the user's changes to the engine."""
        self.runner.bind(self.engine, self.engine._placement, self.engine._options)
        return self.runner

    def structure(self, graph: Graph) -> Structure:
        return structure_of(self.engine.optimizer, graph, self.placement, self.options)

    def training_batch(self, batch: PyTree) -> Batch:
        """Returns a batch as `train_step` would give it to the step."""
        return self.engine._prepare(batch, self.options.num_microbatches)

    def current_step(self) -> int:
        """Returns the engine's step, or 0 if it holds only shapes or has lost its state."""
        value = self.engine.step.get_raw_value()
        return 0 if is_abstract(value) or self.runner.is_lost else int(value)

    def report(self, leave: int = 0) -> None:
        """Logs the skips of all but the last `leave` calls."""
        self.runner.wait(leave)
        reporter, limit = self.runner.reporter, self.options.max_consecutive_skips
        reporter.deliver(lambda launch, i: self.cause_of_skip(launch.batch_at(i)), limit, leave)

    def cause_of_skip(self, batch: Batch | None) -> str | None:
        runner = self.bind()
        return cause_of_skip(runner.graph, runner.state(), self.engine.explain_skip, batch)

    def take_restored_arrays(self) -> None:
        """Makes the engine usable again after a restore has replaced its arrays."""
        self.runner.is_lost, self.runner.forward_calls = False, 0
        if not self.engine.step.ndim:  # An engine built under vmap only steps under vmap.
            runner = self.bind()
            if self.options.may_donate:
                runner.claim([])
