"""TRL, transformers and Tunix, on the same tokens. Each is left out unless it is installed."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import contenders
import llama
from timing import Runner
from workloads import Workload


@contextlib.contextmanager
def in_torch(task: str, data: Any = None) -> Iterator[dict[str, Runner]]:
    """Starts `with_torch.py` in the Python of $TORCH_PYTHON. It is idle between its turns."""
    if "TORCH_PYTHON" not in os.environ:
        yield {}
        return
    command = [os.environ["TORCH_PYTHON"], str(Path(__file__).with_name("with_torch.py")), task]
    with in_process(command, data) as run:
        yield {"PyTorch": run}


@contextlib.contextmanager
def in_process(command: list[str], data: Any) -> Iterator[Runner]:
    """Starts a program that reads `data`, and then numbers of steps. It answers each "ready"."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def run(request: Any) -> None:
            assert process.stdin and process.stdout
            print(json.dumps(request), file=process.stdin, flush=True)
            if "ready\n" not in process.stdout:
                raise RuntimeError(f"{command} has ended.")

        run(data)
        yield run


@contextlib.contextmanager
def with_baseline(script: str, job: Any) -> Iterator[dict[str, Runner]]:
    """Has `script` serve a job with this checkout, and with that of $BASELINE if there is one.

    Each runs in a process of its own, so that neither has the better heap.
    """
    checkouts = {"maxengine": Path(__file__).parents[2], "The baseline": os.environ.get("BASELINE")}
    with contextlib.ExitStack() as stack:
        runners = {}
        for name, checkout in checkouts.items():
            if checkout:
                path = f"PYTHONPATH={checkout}:{os.environ['PYTHONPATH']}"
                command = ["env", path, sys.executable, script, "serve"]
                runners[name] = stack.enter_context(in_process(command, job))
        yield runners


def serve(start: Callable[[Any], Runner]) -> None:
    """The other end of `in_process`."""
    run = start(json.loads(input()))
    print("ready", flush=True)
    for line in sys.stdin:
        run(int(line))
        print("ready", flush=True)


def token_logprobs(model: llama.Llama, batch: dict[str, Any]) -> jax.Array:
    """Scores rows with Tunix's chunked head. Entry `t` is about token `t + 1`."""
    from tunix.rl.common import compute_chunked_logps

    hidden = model.body(batch["tokens"], batch.get("segment_ids"), batch.get("positions"))
    model.compute_final_logits = model.lm_head.__call__  # type: ignore[attr-defined]
    targets, mask = jnp.roll(batch["tokens"], -1, 1), jnp.roll(batch["loss_mask"], -1, 1)
    logprobs = compute_chunked_logps(model, hidden, targets, 1.0, 32, False)
    del model.compute_final_logits  # type: ignore[attr-defined]
    return logprobs * mask


def tunix(work: Workload, loss: Callable[..., jax.Array], batch: Any) -> dict[str, Runner]:
    """Tunix's trainer, on a loss that is written with `token_logprobs`."""
    if importlib.util.find_spec("tunix") is None:
        return {}
    run = contenders.tunix(dataclasses.replace(work, loss=loss, batch=batch))
    assert run is not None
    return {"Tunix": run}
