"""The examples: their file readers, their Llama, and a few steps of each script."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from flax import nnx

import chat
import dpo
import llama
import sft
from helpers import TESTS, run_python

EXAMPLES = TESTS.parent / "examples"
LINES = [
    {"prompt": "Où est Paris\u2028?", "completion": "En France."},
    {"messages": chat.exchange("Hi.", "Hello.") + chat.exchange("Bye.", "Goodbye.")},
]
TINY = llama.Config(32, 16, 24, 2, 4, 2, rope_theta=50.0)


def write_lines(path, records, *, start="", between="\n"):
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    path.write_bytes((start + between.join(lines) + between).encode())
    return path


@pytest.mark.parametrize(
    "form", [{}, {"start": "\ufeff"}, {"between": "\r\n"}, {"start": "\n", "between": "\n \n"}]
)
def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(tmp_path, form):
    read = sft.read(write_lines(tmp_path / "data.jsonl", LINES, **form))
    expected = [chat.exchange("Où est Paris\u2028?", "En France."), LINES[1]["messages"]]
    assert [messages for _, messages in read] == expected


@pytest.mark.parametrize(
    ("read", "line", "message"),
    [
        (sft.read, b'{"prompt": "a", "completion": ', "one JSON object on each line"),
        (sft.read, b'["a", "b"]', "no object"),
        (sft.read, b'{"prompt": "caf\xe9", "completion": "b"}', "not UTF-8"),
        (sft.read, b'{"prompt": "a", "answer": "b"}', '"completion" is not among'),
        (sft.read, b'{"messages": [{"role": "user", "content": "a"}]}', "assistant's message"),
        (dpo.read, b'{"prompt": "a", "chosen": "b", "rejected": null}', '"rejected" is null'),
    ],
)
def test_a_bad_line_is_reported_with_its_number(tmp_path, read, line, message):
    good = json.dumps(dict.fromkeys(["prompt", "completion", "chosen", "rejected"], "a")).encode()
    (path := tmp_path / "data.jsonl").write_bytes(b"\r\n".join([good, b"", line, good]))
    with pytest.raises(SystemExit, match=f"data.jsonl, line 3: .*{message}"):
        read(path)


@nnx.jit
def tiny_llama():
    model, rngs = llama.Llama(TINY, lora_rank=2), nnx.Rngs(1)
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: rngs.normal(x.shape) / 3, adapters))
    return model


@jax.jit
def logits_of(model, tokens):
    return model(tokens)


def test_sampling_with_the_cache_equals_greedy_decoding_without_it():
    model, lengths = tiny_llama(), np.array([5, 2])
    prompts = np.random.default_rng(0).integers(0, 32, (2, 5))
    sampled = llama.sample(model, prompts, lengths, jax.random.key(0), steps=6, temperature=0)
    tokens, rows = np.pad(prompts, [(0, 0), (0, 6)]), np.arange(2)
    for index in range(6):
        chosen = logits_of(model, tokens)[rows, lengths + index - 1].argmax(axis=-1)
        np.testing.assert_array_equal(sampled[:, index], chosen)
        tokens[rows, lengths + index] = chosen
    assert len(np.unique(sampled)) > 3


def test_an_export_has_the_adapters_merged_in(tmp_path):
    model, tokens = tiny_llama(), np.arange(12).reshape(2, 6)
    config = dataclasses.asdict(TINY) | {"model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    llama.export(model, tmp_path, tmp_path / "merged")
    merged = llama.load(tmp_path / "merged")
    assert not nnx.state(merged, nnx.LoRAParam)
    np.testing.assert_allclose(logits_of(merged, tokens), logits_of(model, tokens), atol=1e-4)


@pytest.mark.slow
def test_smollm2_gives_the_tokens_and_logits_of_transformers():
    folder = llama.find(llama.DEFAULT_MODEL)
    tokenizer = chat.Chat(folder)
    ids = tokenizer.prompt("What is the capital of France?")
    # From transformers 5.27.1 in float32, by position and token.
    expected = {(0, 0): 14.3637, (5, 100): 1.0559, (29, 2): 21.7839, (36, 504): 31.3308}
    assert len(ids) == 37 and ids[-9:] == [282, 4649, 47, 2, 198, 1, 520, 9531, 198]
    logits = logits_of(llama.load(folder), np.array([ids]))[0]
    np.testing.assert_allclose([logits[at] for at in expected], list(expected.values()), atol=2e-3)

    tokens, mask = map(np.array, tokenizer.row("", LINES[1]["messages"], max_length=512))
    learned = tokenizer.tokenizer.decode(tokens[mask].tolist(), skip_special_tokens=False)
    assert learned == "Hello.<|im_end|>Goodbye.<|im_end|>"


def figures(pattern, output):
    return [float(number) for number in re.findall(pattern, output)]


@pytest.mark.slow
def test_quickstart_survives_what_ruins_the_unguarded_run(tmp_path):
    output = run_python(EXAMPLES / "quickstart.py", "--steps=100", cwd=tmp_path)
    assert figures(r"([\d.]+) guarded, nan unguarded", output)[0] < 3.5
    assert (tmp_path / "out" / "quickstart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_sharded():
    output = run_python(EXAMPLES / "sharded.py", "--steps=52")
    before, after = figures(r"([\d.]+) (?:before|after)", output)
    assert after < before - 1 and "1 NONFINITE" in output and "fsdp on a mesh of data=" in output


@pytest.mark.slow
def test_ppo():
    before, after = figures(
        r"Mean return \w+: ([\d.]+)", run_python(EXAMPLES / "ppo_cartpole.py", "--rollouts=6")
    )
    assert after > 3 * before


@pytest.mark.slow
def test_sft_on_a_users_file(tmp_path):
    records = [{"prompt": f"Count to {n}.", "completion": "No, thank you."} for n in range(10)]
    data = write_lines(tmp_path / "data.jsonl", records, start="\ufeff", between="\r\n")
    options = f"--data={data}", "--steps=3", "--rows=2", f"--export={tmp_path / 'merged'}"
    before, after = figures(r"loss ([\d.]+)", run_python(EXAMPLES / "sft.py", *options))
    assert after < before and (tmp_path / "merged" / "model.safetensors").is_file()


@pytest.mark.slow
def test_dpo_on_a_users_file(tmp_path):
    records = [{"prompt": f"Is {n} a number?", "chosen": "Yes.", "rejected": "No."} for n in "1234"]
    options = f"--data={write_lines(tmp_path / 'data.jsonl', records)}", "--steps=2", "--rows=1"
    before, after = figures(r"loss ([\d.]+)", run_python(EXAMPLES / "dpo.py", *options))
    assert before == 0.693 and after < before


@pytest.mark.slow
def test_grpo():
    output = run_python(EXAMPLES / "grpo.py", "--steps=2", "--held-out=8")
    assert len(figures(r"Held-out \w+: (\d) of 8", output)) == 2
    assert figures(r"Step (\d): reward", output) == [1, 2] and "KL" in output
