"""The examples: their file readers, their Llama, and a few steps of each script."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
import tokenizers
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
        (sft.read, b'{"messages": [{"role": "user", "content": "a", "weight": 2}]}', "0 or 1"),
        (sft.read, b'{"messages": [{"role": "human", "content": "a"}]}', '"human" is unknown'),
        (dpo.read, b'{"prompt": "a", "chosen": "b", "rejected": null}', '"rejected" is null'),
    ],
)
def test_a_bad_line_is_reported_with_its_number(tmp_path, read, line, message):
    good = json.dumps(dict.fromkeys(["prompt", "completion", "chosen", "rejected"], "a")).encode()
    (path := tmp_path / "data.jsonl").write_bytes(b"\r\n".join([good, b"", line, good]))
    with pytest.raises(SystemExit, match=f"data.jsonl, line 3: .*{message}"):
        read(path)


TURNS = "{% for m in messages %}<{{ m.role }}>BODY$\n{% endfor %}"
TURNS += "{{ '<assistant>' if add_generation_prompt }}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}")
MARKED = TURNS.replace("BODY", "{% generation %}{{ m.content }}{% endgeneration %}")
FORGETFUL = TURNS.replace("BODY", "{{ m.content if loop.last else m.content.split('|')[-1] }}")
WITH_TOOLS = "{{ tools | tojson }}" + TURNS.replace("BODY", "{{ m.content }}{{ m.tool_calls }}")


def chat_with(folder, template):
    """A tokenizer of characters, with its template in a file and its end token as a dict."""
    vocabulary = {chr(code): code for code in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    end = {"__type": "AddedToken", "content": "$", "special": True}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    return chat.Chat(folder)


def learned_text(tokenizer, row):
    return tokenizer.tokenizer.decode(np.array(row["tokens"])[row["loss_mask"]].tolist())


TWO_TURNS = chat.exchange("a", "hm|b") + chat.exchange("c", "d")
CALL = {"role": "assistant", "content": None, "tool_calls": ["f"]}


@pytest.mark.parametrize(
    ("template", "line", "text", "learned"),
    [
        (MARKED, {"messages": TWO_TURNS}, "<user>c$", ["hm|b$d$"]),
        (FORGETFUL, {"messages": TWO_TURNS}, "<assistant>b$\n<user>c$", ["hm|b$", "d$"]),
        (
            PLAIN,
            {"messages": [m | {"weight": int(m["content"] == "d")} for m in TWO_TURNS]},
            "hm|b",
            ["d$"],
        ),
        (PLAIN, {"system": "s", "prompt": "a", "completion": "b"}, "<system>s$", ["b$"]),
        (PLAIN, {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, "hm|b", ["d$"]),
        (
            WITH_TOOLS,
            {"messages": [TWO_TURNS[0], CALL], "tools": [{"name": "f"}]},
            '"name"',
            ["['f']$"],
        ),
    ],
)
@pytest.mark.slow
def test_a_line_is_learned_as_it_says(tmp_path, template, line, text, learned):
    tokenizer = chat_with(tmp_path, template)
    [example] = sft.read(write_lines(tmp_path / "data.jsonl", [line]))
    rows = tokenizer.rows(*example, max_length=512)
    assert [learned_text(tokenizer, row) for row in rows] == learned
    assert text in tokenizer.tokenizer.decode(rows[-1]["tokens"])


@pytest.mark.parametrize(
    "line", [{"messages": [TWO_TURNS[0], CALL]}, {"messages": TWO_TURNS, "tools": [{}]}]
)
@pytest.mark.slow
def test_tools_that_the_template_would_drop_are_refused(tmp_path, line):
    [example] = sft.read(write_lines(tmp_path / "data.jsonl", [line]))
    with pytest.raises(SystemExit, match=r'line 1: .* ignores "tool'):
        chat_with(tmp_path, PLAIN).rows(*example, max_length=512)


def test_every_form_of_preference_pair_reads_alike(tmp_path):
    good, bad = chat.exchange("a", "b"), chat.exchange("a", "c")
    lines = [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]},
        {"prompt": "a", "chosen": good, "rejected": bad},
        {"chosen": good, "rejected": bad},
    ]
    pairs = dpo.read(write_lines(tmp_path / "data.jsonl", lines))
    assert [pair[1:] for pair in pairs] == [(good, bad)] * 4


@nnx.jit
def tiny_llama():
    model, rngs = llama.Llama(TINY, lora_rank=2), nnx.Rngs(1)
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: rngs.normal(x.shape) / 3, adapters))
    return model


@jax.jit
def logits_of(model, tokens):
    return model(tokens)


@pytest.mark.slow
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


def test_packed_documents_do_not_see_each_other():
    model, tokens = tiny_llama(), np.arange(6)[None]
    packed = jax.jit(llama.Llama.__call__)(model, tokens, tokens // 3, tokens % 3)
    apart = logits_of(model, tokens.reshape(2, 3))
    np.testing.assert_allclose(packed.reshape(apart.shape), apart, atol=1e-4)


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

    [row] = tokenizer.rows("", LINES[1]["messages"], max_length=512)
    assert learned_text(tokenizer, row) == "Hello.<|im_end|>Goodbye.<|im_end|>"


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
    command = EXAMPLES / "sft.py", f"--data={data}", "--steps=3", "--rows=2", "--bfloat16"
    output = run_python(*command, "--microbatches=2", "--remat", cwd=tmp_path)
    before, after = figures(r"loss ([\d.]+)", output)
    # The same run again trains nothing, and exports what the first one left.
    again = figures(r"loss ([\d.]+)", run_python(*command, "--export=merged", cwd=tmp_path))
    assert after < before and again[1] == pytest.approx(after, abs=0.05)
    assert (tmp_path / "merged" / "model.safetensors").is_file()


@pytest.mark.slow
def test_dpo_on_a_users_file(tmp_path):
    records = [{"prompt": f"Is {n} a number?", "chosen": "Yes.", "rejected": "No."} for n in "1234"]
    options = f"--data={write_lines(tmp_path / 'data.jsonl', records)}", "--steps=2", "--rows=1"
    before, after = figures(
        r"loss ([\d.]+)", run_python(EXAMPLES / "dpo.py", *options, cwd=tmp_path)
    )
    assert before == 0.693 and after < before


@pytest.mark.slow
def test_grpo():
    output = run_python(EXAMPLES / "grpo.py", "--steps=2", "--held-out=8")
    assert len(figures(r"Held-out \w+: (\d) of 8", output)) == 2
    assert figures(r"Step (\d): reward", output) == [1, 2] and "KL" in output
