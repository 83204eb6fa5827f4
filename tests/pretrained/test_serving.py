"""llama.cpp's own scripts convert the exports, and its server gives the same answers."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import optax
import pytest
from safetensors.numpy import load_file
from tokenizers import decoders

from helpers import TESTS
from maxengine.post_training import SFTEngine
from maxengine.pretrained import LoRA, chat, chat_batches, export, load
from merging import divergences
from tiny import MODELS, RECENT, SMOLLM2, edited, make_tokenizer, tuned

pytestmark = pytest.mark.serving
PROMPTS = [f"What does Python's {x} return?" for x in ("abs", "len", "sorted", "zip", "round")]


def convert(kind, folder, *options):
    [scripts] = Path(os.environ["LLAMA_CPP"]).glob("llama_cpp_python-*/vendor/llama.cpp")
    command = [os.environ["TORCH_PYTHON"], scripts / f"convert_{kind}_to_gguf.py", folder, *options]
    file = Path(f"{folder}.gguf")
    run = subprocess.run([*command, "--outfile", file], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return file


@contextlib.contextmanager
def serving(*options):
    """Yields a function that asks a server on loopback for its greedy answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = Path(os.environ["LLAMA_CPP"], "bin", "llama-server")
    command = [
        program,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--jinja",
        "-c",
        "512",
        *options,
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt):
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "temperature": 0,
            "max_tokens": 64,
        }
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        [choice] = json.load(opener.open(url, json.dumps(body).encode(), timeout=60))["choices"]
        assert choice["finish_reason"] == "stop"
        return choice["message"]["content"]

    with subprocess.Popen(command) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with contextlib.suppress(OSError):
                    opener.open(f"http://127.0.0.1:{port}/health", timeout=5)
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.kill()


@pytest.fixture(scope="module")
def model():
    model = load(SMOLLM2, lora=LoRA(8, 32), dtype="float32")
    sample = TESTS.parent / "examples" / "sample.jsonl"
    batches = chat_batches(sample, model.tokenizer, length=128, rows=1)
    SFTEngine(model, optax.adamw(5e-4), clip_norm=1.0).fit(batches, until_step=12)
    return model


def test_a_server_gives_the_answers_of_chat_from_a_merge_and_from_an_adapter(tmp_path, model):
    export(model, tmp_path / "adapter")
    export(model, tmp_path / "merged", merge=True, dtype="bfloat16")
    export(untuned := load(SMOLLM2), tmp_path / "base")
    expected = chat(model, PROMPTS, max_tokens=64)
    assert not set(expected) & set(chat(untuned, PROMPTS, max_tokens=64))
    with serving("-m", convert("hf", tmp_path / "merged")) as ask:
        assert list(map(ask, PROMPTS)) == expected
    adapter = convert("lora", tmp_path / "adapter", "--base", tmp_path / "base")
    with serving("-m", convert("hf", tmp_path / "base"), "--lora", adapter) as ask:
        assert list(map(ask, PROMPTS)) == expected


def with_only_sparse_layers(folder):
    """As in the released models. The fixture's first layer is dense, which llama.cpp refuses."""
    tensors = load_file(MODELS / "qwen3_moe" / "model.safetensors")
    changes = {name: None for name in tensors if ".layers.0.mlp." in name}
    changes |= {k.replace(".1.", ".0.", 1): x for k, x in tensors.items() if ".layers.1.mlp." in k}
    return edited(folder, "qwen3_moe", changes, mlp_only_layers=[])


def tokenizer_for(name):
    """The scripts take only kinds of tokenizer that they know."""
    from transformers import AutoTokenizer, TokenizersBackend

    if "gemma4" not in name:
        return AutoTokenizer.from_pretrained(SMOLLM2)
    backend = make_tokenizer(
        alphabet=[*"ab", "ab", *(f"<0x{x:02X}>" for x in range(256))], merges=[("a", "b")]
    ).backend_tokenizer
    backend.model.byte_fallback, backend.decoder = (
        True,
        decoders.Sequence([decoders.ByteFallback()]),
    )
    return TokenizersBackend(tokenizer_object=backend, eos_token="<end>")


@pytest.mark.parametrize(
    "name", ["llama3", "mistral", "qwen2", "qwen3", "smollm3", "gemma3", *RECENT]
)
def test_every_familys_export_converts(tmp_path, name):
    source = with_only_sparse_layers(tmp_path) if name == "qwen3_moe" else name
    model = tuned(source, tokenizer=tokenizer_for(name))
    export(model, tmp_path / "out", merge=True, dtype="bfloat16")
    if name in ("qwen2", "qwen3_5", "qwen3_5_moe"):
        # transformers gives these Qwen's pre-tokenizer, which the script knows only with Qwen's
        # ids. It finds that out after it has converted the weights and the config.
        with pytest.raises(AssertionError, match="BPE pre-tokenizer was not recognized"):
            convert("hf", tmp_path / "out", *["--no-mtp"] * (name != "qwen2"))
    else:
        assert convert("hf", tmp_path / "out").read_bytes().startswith(b"GGUF")


def test_a_bfloat16_merge_keeps_a_small_adapter_ten_times_better_than_the_nearest_numbers():
    found = divergences(1e-4)
    assert found["As export rounds"] < found["Rounded to the nearest"] / 10
