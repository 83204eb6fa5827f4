"""The chat templates of real models, as TRL ships them."""

import collections
import itertools
import re

import numpy as np
import pytest
import tokenizers

from agents import trace, trls_templates
from forests import separate_rows
from maxengine.pretrained import chat_batches
from maxengine.pretrained.data.forms import prompt_in
from maxengine.pretrained.data.frames import call_with, frames_of, in_parts
from maxengine.pretrained.data.template import Template
from tiny import exchange

TOOL = {"name": "add", "description": "Adds numbers."}
TOOL["parameters"] = {
    "type": "object",
    "properties": {"sum": {"type": "string", "description": "It."}},
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "add", "arguments": {"sum": "1+6"}},
}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One and six?"},
    {"role": "assistant", "content": "<think>Use the tool.</think>", "tool_calls": [CALL]},
    {"role": "tool", "name": "add", "tool_call_id": "abcdefghi", "content": "It makes 7"},
    {"role": "assistant", "content": "<think>Trust it.</think>Seven."},
    {"role": "user", "content": "Twice that?"},
    {"role": "assistant", "content": "<think>Double it.</think>Fourteen."},
]
ANSWERS = {2: ["Use the tool.", "1+6"], 4: ["Trust it.", "Seven."], 6: ["Double it.", "Fourteen."]}
# TRL ships no tokenizers, so each template gets one of bytes, with the tags that it writes.
TAG = r"<[|\uff5c][^<>\s'\"]*>|<\w+\|>|<\w+_of_\w+>|</s>|\[/?[A-Z_]+\]|<SPECIAL_\d+>|</assistant>"


def tokenizer_for(template):
    from transformers import TokenizersBackend

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(TAG, template))))
    names = {"bos_token": "<bos>", "eos_token": "</s>"}
    return TokenizersBackend(tokenizer_object=backend, chat_template=template, **names)


def learned_spans(record, tokenizer):
    """Returns the ids before each run of learned tokens, and the text of that run."""
    spans = []
    for batch in chat_batches([record], tokenizer, length=2**16, rows=1):
        for ids, mask in separate_rows(batch):
            for run in re.finditer("1+", "".join("01"[int(x)] for x in mask)):
                context = ids[: run.start()].tolist()
                spans.append((context, tokenizer.decode(ids[run.start() : run.end()])))
    return spans


def at_inference(tokenizer, messages, **options):
    """Some templates for images take only lists of parts, as their processors give them."""
    messages = list(map(in_parts, messages)) if frames_of(tokenizer).needs_parts else messages
    if "<|channel|>analysis" in tokenizer.chat_template:  # gpt-oss takes reasoning in a field.
        found = [re.fullmatch("<think>(.*)</think>(.*)", x["content"]) for x in messages]
        fields = ({"thinking": x[1], "content": x[2]} if x else {} for x in found)
        messages = [x | own for x, own in zip(messages, fields, strict=True)]
    options["add_generation_prompt"] = True
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


def check(record, tokenizer):
    """Each answer must be learned once, after the ids of inference, up to an end token."""
    messages, spans = record["messages"], learned_spans(record, tokenizer)
    options = {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(spans) == len(answers)
    for index, parts in zip(answers, ANSWERS.values(), strict=True):
        [(context, text)] = [span for span in spans if parts[-1] in span[1]]
        assert context == at_inference(tokenizer, messages[:index], **options)
        assert all(text.count(part) == 1 for part in parts if part in str(messages[index]))
        assert re.search(f"({TAG})$", text), text
        turn = re.split(TAG, tokenizer.decode(context[-20:]))[-1] + text
        assert turn.count("<think>") <= 1 and turn.count("</think>") <= 1, turn


def with_the_remedy(record, error, tokenizer):
    """Does what an error advises. Returns the remedy's name, and the record."""
    if "enable_thinking" in error and "chat_template_kwargs" not in record:
        return "thinking on", record | {"chat_template_kwargs": {"enable_thinking": True}}
    if "convert=" in error and "tools" in record:  # Moves the tools and the call into text.
        messages = [
            {"role": x["role"].replace("tool", "user"), "content": x["content"]} for x in MESSAGES
        ]
        messages[2]["content"] += "add(1+6)"
        rest = {key: x for key, x in record.items() if key != "tools"}
        return "tools as text", rest | {"messages": messages}
    if "convert=" in error and record["messages"][0]["role"] == "system":
        system, first, *others = record["messages"]
        first = first | {"content": f"{system['content']} {first['content']}"}
        return "system as text", record | {"messages": [first, *others]}
    assert "tokenizer.chat_template" in error, error
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    tokenizer.chat_template += "{{ 'assistant: ' if add_generation_prompt }}"
    return "another template", record


@pytest.mark.torch
def test_every_template_gives_the_context_of_inference_or_a_remedy_that_works(capsys):
    paths = trls_templates()
    outcomes, wrong = collections.defaultdict(list), {}
    for path in paths:
        tokenizer, remedies = tokenizer_for(path.read_text()), []
        record = {"messages": MESSAGES, "tools": [{"type": "function", "function": TOOL}]}
        while len(remedies) < 5:
            try:
                check(record, tokenizer)
            except AssertionError as error:
                wrong[path.stem] = str(error)[:300]
            except ValueError as error:
                remedy, record = with_the_remedy(record, str(error), tokenizer)
                remedies.append(remedy)
                continue
            break
        outcomes[", ".join(remedies) or "none"].append(path.stem)
        assert len(remedies) < 5, path.stem
    with capsys.disabled():
        for remedies, names in outcomes.items():
            print(f"\n{len(names)} of {len(paths)} templates need the remedies: {remedies}")
    assert len(outcomes["none"]) > len(paths) / 3 and wrong == {}


@pytest.mark.torch
def test_a_reply_is_written_as_at_inference_or_refused_under_each_of_trls_templates():
    outcomes = collections.Counter()
    for path, role in itertools.product(trls_templates(), ("tool", "user")):
        tokenizer = tokenizer_for(path.read_text())
        template, reply = Template(tokenizer), {"role": role, "content": "It makes 7"}
        reply |= {"name": "tool"} if role == "tool" and path.stem == "gemma4" else {}
        prompt = prompt_in("One and six?").conversations[0]
        try:
            ids = template.between_turns(prompt, [reply], stop="")
        except ValueError:
            outcomes[role, "refused"] += 1
            continue
        turn, ending = {"role": "assistant", "content": "Call"}, "Call"
        if tokenizer.decode(ids[0]) in ("<|tool_response>", "<|call|>"):
            turn, ending = call_with({"key": "Call"}, "tool"), ""
            outcomes["after a call", path.stem] += 1
        messages = [*prompt.messages, turn, reply]
        given = at_inference(tokenizer, messages)
        assert given[-len(ids) :] == ids and tokenizer.decode(given[: -len(ids)]).endswith(ending)
        assert "It makes 7" in tokenizer.decode(ids)
        outcomes[role, "right"] += 1
    assert outcomes["tool", "right"] > 50 and outcomes["user", "refused"] < 10
    assert outcomes["after a call", "gemma4"] == 1


@pytest.mark.torch
def test_long_traces_are_written_as_they_would_be_prefix_by_prefix(monkeypatch):
    traces = [trace(0, 21, 1, words=4), trace(1, 21, 5, 0.5, words=4), trace(2, 13, 13, 1, words=4)]
    traces[2] = {"messages": traces[2]["messages"][1:]}
    compared = 0
    for path, record in itertools.product(trls_templates(), traces):
        tokenizer = tokenizer_for(path.read_text())
        with monkeypatch.context() as patch:
            patch.setattr("maxengine.pretrained.data.turns._FEW_ANSWERS", 99)
            patch.setattr(Template, "_can_cut_at_ends", False)
            try:
                expected = learned_spans(record, tokenizer)
            except ValueError:
                continue
        assert learned_spans(record, tokenizer) == expected, path.stem
        compared += 1
    assert compared > 100


@pytest.mark.torch
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("reasons", [0, 1])
def test_an_agents_trace_costs_little_more_than_one_rendering(name, reasons):
    [path] = (x for x in trls_templates() if x.stem == name)
    tokenizer, record = tokenizer_for(path.read_text()), trace(0, 12, reasons=reasons, words=300)
    options = {"tools": record["tools"], **record["chat_template_kwargs"]}
    once = tokenizer.apply_chat_template(record["messages"], **options)["input_ids"]
    [batch] = chat_batches([record], tokenizer, length=2**16, rows=1)
    assert (batch["segment_ids"] > 0).sum() < 1.2 * len(once)


@pytest.mark.torch
def test_tools_results_that_are_written_as_a_users_are_no_questions():
    [path] = (x for x in trls_templates() if x.stem == "qwen3")
    tokenizer = tokenizer_for(path.read_text())
    for seed in range(100):
        rng, messages = np.random.default_rng(seed), []
        turns, share = rng.integers(11, 17), rng.choice([0.3, 0.7])
        for turn in range(turns):
            is_result = turn and rng.random() >= 0.3
            said = f"<tool_response>\n{turn}\n</tool_response>" if is_result else f"Why {turn}?"
            reasons = f"<think>\nr{turn}\n</think>\n\n" if rng.random() < share else ""
            messages += exchange(said, f"{reasons}a{turn}")
        spans = learned_spans({"messages": messages}, tokenizer)
        prefixes = [messages[:end] for end in range(1, len(messages), 2)]
        given = tokenizer.apply_chat_template(prefixes, add_generation_prompt=True)
        assert sorted(context for context, _ in spans) == sorted(given["input_ids"]), seed


@pytest.mark.torch
def test_gpt_oss_learns_reasoning_in_its_channel_and_is_read_back_in_tags():
    [path] = (x for x in trls_templates() if x.stem == "gptoss")
    tokenizer = tokenizer_for(path.read_text())
    record = {"messages": MESSAGES, "tools": [{"type": "function", "function": TOOL}]}
    spans = learned_spans(record, tokenizer)
    start = "<|channel|>analysis<|message|>"
    assert all(text.startswith(start) and "<think>" not in text for _, text in spans)
    in_a_field = {"role": "assistant", "content": "Fourteen.", "reasoning_content": "Double it."}
    assert learned_spans(record | {"messages": [*MESSAGES[:-1], in_a_field]}, tokenizer) == spans

    def read(context, text):
        ids = np.array(tokenizer.encode(text, add_special_tokens=False)[:-1])
        return Template(tokenizer).read_turn(np.array(context), ids, "")

    call = '<tool_call>{"name": "add", "arguments": {"sum": "1+6"}}</tool_call>'
    wanted = {MESSAGES[2]["content"] + call, MESSAGES[4]["content"], MESSAGES[6]["content"]}
    assert {read(*span) for span in spans} == wanted
    assert read([0], f"{start}Cut offf") == "<think>Cut off"
    with pytest.raises(ValueError, match="would be learned as letters"):
        learned_spans({"prompt": "Hi.", "completion": f"{start}Hm."}, tokenizer)
    with pytest.raises(ValueError, match="cannot be begun"):
        Template(tokenizer).prompt(prompt_in(exchange("Hi.", "Well,")))
