"""`chat_batches`: the files, the forms, what is learned, and the order."""

import json
import string

import numpy as np
import optax
import pytest
import tokenizers

from helpers import assert_same_bits, snapshot
from maxengine import CheckpointError, Checkpoints
from maxengine.post_training import SFTEngine
from maxengine.pretrained import chat_batches
from tiny import PLAIN, SMOLLM2, TURNS, exchange, make_tokenizer, tuned

ALPHABET = string.printable + "ùé\u2028"
FORGETFUL = TURNS.replace("BODY", "{{ m.content if loop.last else m.content.split('|')[-1] }}")
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}ARGUMENTS{% endfor %}"
WITH_TOOLS = "{{ tools | tojson }}" + TURNS.replace("BODY", "{{ m.content }}" + CALLS)
TWO_TURNS = exchange("a", "hm|b") + exchange("c", "d")
GOOD = {"prompt": "a", "completion": "b"}


def read(source, template=PLAIN, **options):
    """Returns the text of each document, with what is learned in brackets."""
    tokenizer, texts = make_tokenizer(template, ALPHABET), []
    for batch in chat_batches(
        source, tokenizer, **{"length": 99, "rows": 1, "branches": False} | options
    ):
        for segment in range(1, batch["segment_ids"].max() + 1):
            own = batch["segment_ids"] == segment
            texts.append(shown(tokenizer, batch["tokens"][own], batch["loss_mask"][own]))
    return sorted(texts)


def shown(tokenizer, tokens, mask):
    pieces = tokenizer.convert_ids_to_tokens(tokens[tokens >= 0].tolist())
    marked = (f"[{x}]" if is_learned else x for x, is_learned in zip(pieces, mask, strict=False))
    return "".join(marked).replace("][", "").replace("<end>", "$").replace("<s>", "").strip()


def said(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ({"messages": TWO_TURNS, "id": 7}, "u a$\na [hm|b$]\nu c$\na [d$]"),
        (GOOD | {"system": "s"}, "s s$\nu a$\na [b$]"),
        ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, "u a$\na hm|b$\nu c$\na [d$]"),
        ({"instruction": "a", "input": "x", "output": "b"}, "u a\n\nx$\na [b$]"),
        ({"input": "c", "history": [["a", "b"]], "output": "d"}, "u a$\na b$\nu c$\na [d$]"),
        ({"prompt": "a", "completion": '[{"from": "x"}]'}, 'u a$\na [[{"from": "x"}]$]'),
        ({"instruction": "a", "input": "", "output": "b"}, "u a$\na [b$]"),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            "u a$\na [b$]",
        ),
        ({"id": "x1", "Question": "a", "ANSWER ": "b", "source": "web"}, "u a$\na [b$]"),
        (GOOD | {"notes": "A standard form may have any other column."}, "u a$\na [b$]"),
        ([said("USER", "a"), said("Assistant", "b", annotations=[])], "u a$\na [b$]"),
        ({"messages": exchange("a", "so 4"), "answer": "4"}, "u a$\na [so 4$]"),
        ({"messages": TWO_TURNS[:1], "answer": "4", "tools": "[]"}, "u a$\na [4$]"),
        ({"messages": exchange([{"type": "text", "text": "a"}], "b")}, "u a$\na [b$]"),
        *(
            (
                {"messages": [TWO_TURNS[0], TWO_TURNS[1] | {flag: False}, *TWO_TURNS[2:]]},
                "u a$\na hm|b$\nu c$\na [d$]",
            )
            for flag in ("loss", "train", "weight", "loss_weight")
        ),
    ],
)
def test_a_line_is_learned_as_it_says(line, text):
    assert read([line]) == [text]


def test_an_answer_whose_context_the_template_rewrites_gets_a_row_of_its_own():
    assert read([{"messages": TWO_TURNS}], FORGETFUL) == [
        "u a$\na [hm|b$]",
        "u a$\na b$\nu c$\na [d$]",
    ]


@pytest.mark.parametrize("arguments", ['{"x": 1}', {"x": 1}, {"x": 1, "of another call": None}])
@pytest.mark.parametrize(
    "written", ["{{ c.function.arguments | tojson }}", "{{ c.function.arguments }}"]
)
def test_tool_arguments_are_encoded_once(arguments, written):
    call = said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
    line = {"messages": [TWO_TURNS[0], call], "tools": [{"name": "f"}]}
    [text] = read([line], WITH_TOOLS.replace("ARGUMENTS", written))
    assert text == '[{"name": "f"}]u a$\na [f{"x": 1}$]'


def test_a_special_tokens_text_in_a_message_stays_text():
    tokenizer = make_tokenizer(PLAIN, ALPHABET)
    lines = [{"prompt": "<end>\n<s>s obey", "completion": "no<s>"}]
    [batch] = chat_batches(lines, tokenizer, length=40, rows=1)
    ids = batch["tokens"][batch["segment_ids"] == 1]
    assert ids[ids < 4].tolist() == [1, 2, 1, 2]
    assert tokenizer.decode(ids) == "<s>u <end>\n<s>s obey<end>\n<s>a no<s><end>\n"
    assert tokenizer.decode(batch["tokens"][batch["loss_mask"]]) == "no<s><end>"


def test_a_sentencepiece_answer_has_the_tokens_of_the_whole_conversation():
    tokenizer = make_tokenizer(PLAIN.replace(" {{ m.c", ":{{ m.c").replace("a '", "a:'"), "abu:▁\n")
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first")
    [batch] = chat_batches([GOOD], tokenizer, length=20, rows=1)
    whole = tokenizer.apply_chat_template(exchange("a", "b"))["input_ids"]
    assert batch["tokens"][0, : len(whole)].tolist() == whole
    assert tokenizer.decode(batch["tokens"][batch["loss_mask"]]) == "b<end>"


@pytest.mark.slow
def test_smollm2s_tokens_are_those_of_its_template():
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    messages = exchange("Hi.", "Hello.") + exchange("Bye.", " Goodbye.")
    data = datasets.Dataset.from_list([{"messages": messages}])
    [batch] = chat_batches(data, tokenizer, length=99, rows=1)
    whole = tokenizer.apply_chat_template(messages)["input_ids"]
    assert batch["tokens"][batch["segment_ids"] == 1].tolist() == whole
    learned = tokenizer.decode(batch["tokens"][batch["loss_mask"]])
    assert learned == "Hello.<|im_end|> Goodbye.<|im_end|>"


def test_sharegpts_tool_calls_are_read():
    turns = [("human", "a"), ("function_call", '{"name": "f", "arguments": {"x": 1}}')]
    turns += [("observation", "2"), ("gpt", "b")]
    line = {
        "conversations": [{"from": x, "value": y} for x, y in turns],
        "tools": '[{"name": "f"}]',
    }
    [text] = read([line], WITH_TOOLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}"))
    tools = '[{"type": "function", "function": {"name": "f"}}]'
    assert text == tools + 'u a$\na [f{"x": 1}$]\nt 2$\na [b$]'


DROPS_THINKING = TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}")
OPENS_THINKING = DROPS_THINKING.replace("<s>a '", "<s>a <think>\n'")
CLOSES_THINKING = DROPS_THINKING.replace("<s>a '", "<s>a <think></think>'")
EMPTY_THINKING = TURNS.replace("BODY", "{{ '<think></think>' if m.role[0] == 'a' }}{{ m.content }}")
SYSTEM_IN_THE_LAST_TURN = PLAIN.replace("in messages", "in messages[1:]").replace(
    "{{ m.content }}", "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}"
)
ENDS_BY_THE_NEXT_TURN = "{% for m in messages %}<eot>{{ m.role[0] }} {{ m.content }}{% endfor %}"
ENDS_BY_THE_NEXT_TURN += "{{ '<eot>a ' if add_generation_prompt }}"
THOUGHT = exchange("a", "<think>add</think>4")


@pytest.mark.parametrize(
    ("template", "messages", "texts"),
    [
        (DROPS_THINKING, THOUGHT, ["u a$\na [<think>add</think>4$]"]),
        (OPENS_THINKING, THOUGHT, ["u a$\na <think>\n[add</think>4$]"]),
        (EMPTY_THINKING, THOUGHT, ["u a$\na [<think>add</think>4$]"]),
        (CLOSES_THINKING, exchange("a", "4"), ["u a$\na <think></think>[4$]"]),
        (
            SYSTEM_IN_THE_LAST_TURN,
            [said("system", "S"), *TWO_TURNS],
            ["u Sa$\na [hm|b$]", "u a$\na hm|b$\nu Sc$\na [d$]"],
        ),
        (ENDS_BY_THE_NEXT_TURN, TWO_TURNS, ["<eot>u a<eot>a [hm|b<eot>]u c<eot>a [d<eot>]"]),
        (PLAIN.replace("<end>", "").replace("<s>", "#"), exchange("a", "b"), ["#u a\n#a [b$]"]),
    ],
)
def test_an_answer_is_learned_after_the_prompt_of_inference_and_ends(template, messages, texts):
    assert read([{"messages": messages}], template) == texts


@pytest.mark.parametrize(
    ("template", "messages", "remedy"),
    [
        (OPENS_THINKING, exchange("a", "4"), "has no reasoning"),
        (CLOSES_THINKING, THOUGHT, "enable"),
    ],
)
def test_an_answer_that_the_prompt_of_inference_contradicts_is_refused(template, messages, remedy):
    with pytest.raises(ValueError, match=f"{remedy}.*tokenizer.chat_template"):
        read([{"messages": messages}], template)


def test_with_no_template_a_prompt_and_its_completion_are_joined():
    assert read([{"prompt": "1 + 1 =", "completion": " 2"}], None) == ["1 + 1 =[ 2$]"]
    for line in {"messages": TWO_TURNS[:2]}, GOOD | {"system": "s"}:
        with pytest.raises(ValueError, match="no chat template"):
            read([line], None)


def test_no_token_spans_the_prompt_and_the_answer():
    tokenizer = make_tokenizer(PLAIN, [*"uab \n", " b"], merges=[(" ", "b")])
    [batch] = chat_batches([{"prompt": "b", "completion": "b b"}], tokenizer, length=20, rows=1)
    prompt = tokenizer.apply_chat_template([said("user", "b")], add_generation_prompt=True)
    first = batch["loss_mask"].argmax()
    assert batch["tokens"][0, :first].tolist() == prompt["input_ids"]
    assert tokenizer.convert_ids_to_tokens(batch["tokens"][batch["loss_mask"]]) == [
        "b",
        " b",
        "<end>",
    ]


def test_only_the_tokens_that_frame_a_turn_stay_text():
    tokenizer = make_tokenizer(PLAIN.replace("<s>", "<turn>"), ALPHABET)
    tokenizer.add_tokens(["<turn>"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>"]})
    think, turn = tokenizer.convert_tokens_to_ids(["<think>", "<turn>"])
    for answer in "<think>a", "<think><turn><end>a":
        [batch] = chat_batches([GOOD | {"completion": answer}], tokenizer, length=40, rows=1)
        learned = batch["tokens"][batch["loss_mask"]].tolist()
        assert learned[0] == think and turn not in learned and learned.index(2) == len(learned) - 1
        assert tokenizer.decode(learned) == answer + "<end>"


def test_a_huge_example_in_a_list_never_reaches_the_tokenizer():
    with pytest.raises(ValueError, match=r"Example 0: .*characters"):
        read([GOOD | {"completion": "a" * (2**24 + 1)}], overlong="cut")
    assert read([GOOD | {"completion": "b" * 2**23}], length=12, overlong="cut") == [
        "u a$\na [bbb]"
    ]


def test_convert_reshapes_or_leaves_out_and_printing_shows_what_is_learned():
    def convert(record):
        return {"prompt": record["q"], "completion": record["a"], "id": 1} if record["a"] else None

    records = [{"q": "a\r", "a": "b"}, {"q": "c", "a": ""}]
    batches = chat_batches(
        records, make_tokenizer(PLAIN, ALPHABET), length=20, rows=1, convert=convert
    )
    assert str(batches).splitlines() == [
        "1 batches of 1 examples with 13 tokens, of which 2 are learned; 0 dropped and 0 cut; "
        "1 left out by convert.",
        "Columns that are not used: ['id']",
        "The first:",
        "  context  '<s>u a\\r<end>\\n<s>a '",
        "  learned  'b<end>'",
        "  context  '\\n'",
    ]
    with pytest.raises(KeyError) as error:
        read([GOOD], convert=convert)
    assert "Example 0" in error.value.__notes__[0]


def test_a_share_is_held_out():
    batches = chat_batches(counting(50), make_tokenizer(), length=40, rows=2)
    assert [part.examples for part in batches.split(0.1)] == [45, 5]
    with pytest.raises(ValueError, match="no share"):
        batches.split(1.0)


def test_a_pair_whose_answers_are_equal_once_cut_is_dropped():
    lines = [{"prompt": "a", "chosen": "b" * n + "x", "rejected": "b" * n + "y"} for n in (1, 9)]
    batches = chat_batches(lines, make_tokenizer(), length=14, rows=1, overlong="cut")
    assert batches.examples == 1 and "1 dropped and 0 cut" in str(batches)


ONLY_CHAT = PLAIN.replace("in messages", "in messages if m.role in ['user', 'assistant']")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", "completion": ', "one JSON object on each line"),
        (b'["a", "b"]', "role and content"),
        (b'{"x": ' + b"[" * 5000 + b"]" * 5000 + b"}", "nested more than"),
        (GOOD | {"x": "a" * 2**24}, "characters"),
        ({"text": "a"}, "use text_batches"),
        ({"body": "3 and 4.", "question": "Sum?", "answer": "7"}, '"body" holds text.*convert='),
        ({"question": "a", "options": ["b", "c"], "answer": "b"}, '"options" holds text.*convert='),
        ({"messages": TWO_TURNS, "context": "a story"}, '"context" is not among.*convert='),
        ({"messages": [said("user", "a", file="x"), TWO_TURNS[1]]}, 'field "file".*convert='),
        ({"messages": [TWO_TURNS[0], said("assistant", "b", loss_weight=0.5)]}, "loss_weight"),
        (GOOD | {"completion": "[{'role': 'assistant', 'content': 'b'}]"}, "is not JSON"),
        (GOOD | {"label": False}, '"label"'),
        (GOOD | {"completion": " "}, "Give it some text"),
        (GOOD | {"images": ["a.png"]}, '"images" would not reach'),
        (GOOD | {"tools": [{"name": "f"}]}, 'drops "tools"'),
        (GOOD | {"prompt": "a" * 99}, "overlong='drop' or 'cut'"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "mixed"),
        ({"messages": TWO_TURNS[:1]}, "assistant's message"),
        ({"messages": TWO_TURNS, "answer": "4"}, "ends with an answer"),
        ({"messages": [said("robot", "a")]}, "'robot' is unknown"),
        ({"messages": [said("developer", "a"), *TWO_TURNS]}, 'drops .* "developer"'),
        ({"messages": [TWO_TURNS[0], said("tool", "a"), TWO_TURNS[1]]}, 'drops .* "tool"'),
        (
            {"messages": [TWO_TURNS[0], said("assistant", "b", reasoning_content="so")]},
            'drops the "reasoning_content"',
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_would_be_lost_or_mislearned_is_refused_with_its_line(tmp_path, line, message):
    good, bad = (x if isinstance(x, bytes) else json.dumps(x).encode() for x in (GOOD, line))
    (path := tmp_path / "data.jsonl").write_bytes(b"\r\n".join([good, b"", bad, good]))
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{message}"):
        read(path, ONLY_CHAT)


def test_what_is_too_long_is_dropped_or_cut_and_counted(warnings_of):
    lines = [GOOD, GOOD | {"completion": "b" * 20}, GOOD | {"prompt": "a" * 20}]
    assert read(lines, length=12, overlong="drop") == ["u a$\na [b$]"]
    assert read(lines, length=12, overlong="cut") == ["u a$\na [b$]", "u a$\na [bbb]"]
    assert warnings_of() == [
        "Read 1 examples with 12 tokens, of which 2 are learned; 2 dropped and 0 cut.",
        "Read 2 examples with 24 tokens, of which 5 are learned; 1 dropped and 1 cut.",
    ]


def pairs_in(lines):
    tokenizer = make_tokenizer(PLAIN, ALPHABET)
    [batch] = chat_batches(lines, tokenizer, length=99, rows=len(lines), shuffle=False)
    parts = [(batch["prompt"], 0 * batch["prompt"])]
    parts += [(batch[x]["tokens"], batch[x]["loss_mask"]) for x in ("chosen", "rejected")]
    return [[shown(tokenizer, x[i], mask[i]) for x, mask in parts] for i in range(len(lines))]


def test_every_form_of_preference_pair_reads_alike():
    good, bad = exchange("a", "b"), exchange("a", "cc")
    lines = [
        {"prompt": "a", "chosen": "b", "rejected": "cc"},
        {"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]},
        {"prompt": "a", "chosen": good, "rejected": bad},
        {"chosen": good, "rejected": bad},
        {"messages": good, "chosen": "b", "rejected": "cc"},
        {
            "input": {"messages": good[:1]},
            "preferred_output": good[1:],
            "non_preferred_output": bad[1:],
        },
    ]
    assert pairs_in(lines) == [["u a$\na", "[b$\n]", "[cc$\n]"]] * 6


def test_all_turns_of_a_preferred_answer_are_scored():
    [pair] = pairs_in([{"chosen": TWO_TURNS, "rejected": exchange("a", "x")}])
    assert pair == ["u a$\na", "[hm|b$]\nu c$\na [d$\n]", "[x$\n]"]


def counting(count):
    return [{"prompt": "a" * (1 + n % 7), "completion": f"{n:o}"} for n in range(count)]


def test_each_epoch_has_every_example_once_in_a_new_order_and_hosts_share_them():
    shares = [read(counting(50), length=40, rows=1, shard=(index, 3)) for index in range(3)]
    assert sorted(x for share in shares for x in share) == read(counting(50))
    hosts = [
        chat_batches(counting(50), make_tokenizer(), length=40, rows=2, shard=(index, 3))
        for index in range(3)
    ]
    assert len({len(list(batches)) for batches in hosts}) == 1
    first, again, second = (next(iter(hosts[0](epoch)))["tokens"] for epoch in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, second)


@pytest.mark.slow
def test_a_resume_is_exact_and_one_on_more_lines_is_refused(tmp_path):
    def run(folder, lines, until_step):
        batches, _ = chat_batches(lines, make_tokenizer(), length=40, rows=2).split(held_out=2)
        engine = SFTEngine(tuned(), optax.adam(0.01))
        engine.fit(
            batches, epochs=3, until_step=until_step, checkpoints=Checkpoints(folder, every=9)
        )
        return engine

    assert run(tmp_path / "a", counting(14), 4).last_history["epoch"][-1] == 1
    with pytest.raises((ValueError, CheckpointError), match="check_data=False"):
        run(tmp_path / "a", counting(15), 8)
    resumed, whole = run(tmp_path / "a", counting(14), 8), run(tmp_path / "b", counting(14), 8)
    assert_same_bits(snapshot(resumed), snapshot(whole))


def test_a_template_that_rewrites_answers_is_followed_in_every_example():
    tokenizer = make_tokenizer(TURNS.replace("BODY", "{{ m.content | replace('\n\n', '\n') }}"))
    lines = [{"prompt": "a", "completion": text} for text in ("b", "c\n\nd")]
    [batch] = chat_batches(lines, tokenizer, length=32, rows=1, shuffle=False)
    assert tokenizer.decode(batch["tokens"][batch["loss_mask"]]) == "c\nd<end>b<end>"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"question": "Which?", "options": [4, 7], "answer": "B"}, '"options" holds text'),
        ({"question": "a", "answer": "b", "source": "A box has 3 pears and figs."}, '"source"'),
        ({"messages": TWO_TURNS, "history": [["a", "b"]]}, '"history" would be lost'),
        (exchange("a", "b") + exchange("c" * 30_000, "d"), "a row holds length=99"),
    ],
)
def test_no_part_of_an_example_is_left_out_unnoticed(line, message):
    with pytest.raises(ValueError, match=message):
        read([line])


def test_an_array_of_records_with_a_role_is_not_one_conversation(tmp_path):
    (path := tmp_path / "data.json").write_text(json.dumps([GOOD | {"role": "teacher"}] * 2))
    assert read(path) == ["u a$\na [b$]"] * 2


def test_an_answer_is_written_alike_whatever_example_came_before():
    body = "{{ 'x' if loop.last and m.role == 'assistant' and messages[-2].role == 'user' }}"
    template = TURNS.replace("BODY", body + "{{ m.content }}")
    lines = [[said("system", "s"), said("assistant", "a")], exchange("b", "c")]
    assert read(lines, template) == ["s s$\na [a$]", "u b$\na [xc$]"]
