"""Checks and times maxengine on this machine's device. It installs and downloads nothing.

    python benchmarks/report.py              # Every part, in turn.
    python benchmarks/report.py paths 8B     # Only these.

Each part has a process of its own, which is ended after 470 s. What it prints is also added to
out/report.md. The exit status is 1 if anything failed.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS_FOR_A_PART = 470
_PRECISION, _REAL_SIZE = "checks/precision.py", "speed/real_size.py --large-needs-a-card"
PARTS = {
    "paths": "checks/paths.py",
    "programs": "checks/programs.py",
    "bfloat16-dense": f"{_PRECISION} llama mistral smollm3 qwen2 qwen3",
    "bfloat16-qwen": f"{_PRECISION} qwen3_moe qwen3_5 qwen3_5_moe",
    "bfloat16-gemma": f"{_PRECISION} gemma3 gemma4 gemma4_moe gemma4_unified",
    "bfloat16-gpt-oss": f"{_PRECISION} gpt_oss",
    "engine": "speed/step.py compute update dispatch blocks --rounds 7",
    "1B": f"{_REAL_SIZE} --size 1B --base bfloat16",
    "8B": f"{_REAL_SIZE} --size 8B --base bfloat16",
    "8B-fp8": f"{_REAL_SIZE} --size 8B --base fp8",
    "8B-nf4": f"{_REAL_SIZE} --size 8B",
    "experts": f"{_REAL_SIZE} --size Qwen3-30B-A3B",
    "recurrent": f"{_REAL_SIZE} --size Qwen3.5-9B",
}


def environment() -> dict[str, str]:
    """Returns the parts' variables. The user's own win."""
    folders = (
        ROOT,
        ROOT / "examples",
        *(ROOT / "benchmarks" / x for x in ("", "quality", "compiled")),
    )
    paths = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    usual = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    usual |= {"TRANSFORMERS_VERBOSITY": "error", "TQDM_DISABLE": "1"}
    # JAX takes memory only as it needs it, so that PyTorch finds room on the same card.
    usual |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if all(map(importlib.util.find_spec, ("torch", "peft"))):
        usual["TORCH_PYTHON"] = sys.executable
    return usual | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(paths)}


def run_part(command: str, say: Callable[[str], None]) -> str | None:
    """Runs a script of this folder, and returns how it failed, if it did."""
    script, *arguments = command.split()
    with subprocess.Popen(
        [sys.executable, ROOT / "benchmarks" / script, *arguments],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # So that the processes which it starts can be ended with it.
    ) as process:
        assert process.stdout is not None
        timer = threading.Timer(SECONDS_FOR_A_PART, os.killpg, (process.pid, signal.SIGKILL))
        timer.start()
        try:
            for line in process.stdout:
                say(line.rstrip("\n"))
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            timer.cancel()
    if process.returncode == -signal.SIGKILL:
        return "it ran out of time or memory"
    return f"its exit status was {process.returncode}" if process.returncode else None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "out" / "report.md")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"unknown parts {unknown}; choose from {list(PARTS)}")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    with args.out.open("a") as file:

        def say(line: str) -> None:
            for stream in sys.stdout, file:
                print(line, file=stream, flush=True)

        for name in args.parts or PARTS:
            say(f"## {name}\n")
            start, failure = time.monotonic(), run_part(PARTS[name], say)
            verdict = f"FAILED: {failure}" if failure else "Done"
            say(f"\n{verdict}, after {time.monotonic() - start:.0f} s.\n")
            failed += [name] if failure else []
        say(f"Failed: {', '.join(failed)}." if failed else "Nothing failed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
