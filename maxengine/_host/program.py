"""One jitted function of an engine, bound to the Variables that it may donate."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxengine._device.graph import Role, Values, form, read
from maxengine._device.plan import Outcome, Plan, StepFunction
from maxengine._host.arrays import place

# A global norm keeps every gradient alive at once. XLA's CPU runtime would map that memory anew
# on each step and fault it in page by page, so large gradients go to buffers that are kept.
# Accelerators pool their memory.
_KEPT_GRADIENT_BYTES = 256 * 1024


def _gradient_buffers(plan: Plan, bound: dict[str, nnx.Variable]) -> dict[str, nnx.Variable]:
    """Returns a buffer for the gradient of each large weight on a single CPU device."""
    buffers: dict[str, nnx.Variable] = {}
    for name in plan.named(Role.TRAINABLE) if plan.placement.mesh is None else ():
        x = read(bound[name])
        large = hasattr(x, "shape") and math.prod(x.shape) * 4 >= _KEPT_GRADIENT_BYTES
        if large and next(iter(x.sharding.device_set)).platform == "cpu":
            dtype = plan.gradient_dtype(x.dtype)
            make: Any = jnp.zeros if isinstance(x, jax.Array) else jax.ShapeDtypeStruct
            buffers[name] = nnx.Variable(place(make(x.shape, dtype), x.sharding))
    return buffers


class Program:
    """Runs a step function under `nnx.jit_partial`, which skips the walk over the graph.

    `jit_partial` donates all the Variables that it binds or none, so it binds the trainable
    weights and the optimizer, and the rest of the state comes in as plain inputs.
    """

    def __init__(
        self,
        plan: Plan,
        fn: StepFunction,
        bound: dict[str, nnx.Variable],
        input_names: list[str],
        *,
        donate_state: bool = False,
        donate_last_arg: bool = False,
        keep_gradients: bool = False,
    ) -> None:
        self.donates_state = donate_state
        with plan.placement.context():
            self.buffers = _gradient_buffers(plan, bound) if keep_gradients and donate_state else {}
        bound_names, buffer_names = list(bound), list(self.buffers)

        def traced(variables: list[Any], inputs: list[Any], args: Any, last: Any) -> None:
            *variables, outbox = variables
            values = dict(zip(bound_names, map(read, variables), strict=False))
            values |= zip(input_names, inputs, strict=True)
            changes, outcome = plan.run(fn, values, *args, *last)
            for name, variable in zip(bound_names, variables, strict=False):
                if name in changes:
                    variable.set_raw_value(changes.pop(name))
            if keep_gradients:
                for name, variable in zip(buffer_names, variables[len(bound_names) :], strict=True):
                    variable.set_raw_value(outcome.staged[0][name])
                outcome = Outcome((), outcome.result, outcome.report)
            outbox.set_raw_value((outcome, changes))

        # JAX gives each donated buffer to the first output that it fits. A return value comes
        # first and could take a weight's buffer, so results leave through the last Variable.
        self._outbox: nnx.Variable[Any] = nnx.Variable(None)
        self._jitted = nnx.jit_partial(
            traced,
            [*bound.values(), *self.buffers.values(), self._outbox],
            donate_argnums=(0,) * donate_state + (3,) * donate_last_arg,
            keep_unused=True,  # Or an unread buffer would not be donated.
            graph=False,
            graph_updates=False,
        )
        self._compiled: set[Any] = set()

    def lower(self, inputs: list[Any], args: tuple[Any, ...]) -> Any:
        return self._jitted.lower(inputs, args[:-1], args[-1:])

    def compile(self, inputs: list[Any], args: tuple[Any, ...]) -> bool:
        """Compiles ahead of the call, while Ctrl-C still works. Returns whether it had to."""
        if (signature := form(args)) in self._compiled:
            return False
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self.lower(inputs, args).compile()
        self._compiled.add(signature)
        return True

    def __call__(self, inputs: list[Any], args: tuple[Any, ...]) -> tuple[Outcome, Values]:
        """Updates the bound Variables. Returns the outcome, and the inputs that changed."""
        self._jitted(inputs, args[:-1], args[-1:])
        result = self._outbox.get_raw_value()
        self._outbox.set_raw_value(None)
        return result
