"""With `stream=True`, batches are made as the source is read, and resume exactly."""

import collections
import itertools
import json
import tracemalloc

import datasets
import numpy as np
import optax
import pytest

from helpers import assert_same_bits, at, saving, sigterm, snapshot
from maxengine._checkpoint.encoding import decode, encode
from maxengine.post_training import SFTEngine
from maxengine.pretrained import chat_batches, text_batches
from maxengine.pretrained.data import stream
from tiny import make_tokenizer, tuned

TOKENIZER = make_tokenizer()


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(stream, "_FEWEST_CHARACTERS", 0)
    monkeypatch.setattr(stream, "_CHARACTERS_FOR_A_TOKEN", 8)


def record(number, kind="chat"):
    text = f"{number:o} " + "x" * (number * 7 % 19)
    forms = {"chat": {"prompt": "a", "completion": text}, "text": {"text": text * (number % 5 + 1)}}
    return forms.get(kind, {"prompt": "a", "chosen": text, "rejected": "b"})


def batches_of(source, kind="chat", **options):
    make = text_batches if kind == "text" else chat_batches
    return make(source, TOKENIZER, **{"length": 48, "rows": 2, "stream": True} | options)


def learned_in(batches):
    found = collections.Counter()
    for batch in batches:
        rows = batch.get("chosen", batch)
        segments = rows.get("segment_ids", np.zeros_like(rows["tokens"]))
        for tokens, mask, own in zip(rows["tokens"], rows["loss_mask"], segments, strict=True):
            found.update(tokens[mask & (own == x)].tobytes() for x in set(own[mask]))
    return found


def flat(batches):
    return [json.dumps(encode(dict(x))) for x in batches]


@pytest.mark.parametrize("kind", ["chat", "pairs", "text"])
def test_the_hosts_together_learn_what_is_learned_without_a_stream(kind):
    records = [record(x, kind) for x in range(300)]
    hosts = [list(batches_of(iter(records), kind, shard=(x, 3))) for x in range(3)]
    whole = batches_of(records, kind, stream=False, shard=(0, 1))
    assert learned_in(itertools.chain(*hosts)) == learned_in(whole)
    assert len(set(map(len, hosts))) == 1 and 3 * len(hosts[0]) < 1.1 * len(whole) + 3


def from_a_generator(read):
    def records():
        for number in range(200):
            read.append(number)
            yield record(number)

    return records


def in_shards(read):
    table = datasets.Dataset.from_list([record(x) for x in range(200)])
    return table.to_iterable_dataset(20).map(lambda x: read.append(0) or x)


SOURCES = {
    "generator": lambda read: from_a_generator(read)(),
    "state": in_shards,
    "buffer": lambda read: in_shards(read).shuffle(seed=0, buffer_size=30),
    "mixed": lambda read: datasets.interleave_datasets(
        [in_shards(read), in_shards(read).take(150)], [0.7, 0.3], seed=0
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_state_leads_to_the_same_batches_and_a_source_with_one_is_not_read_again(name):
    states, expected, first = [], [], iter(batches_of(SOURCES[name]([]))(1))
    for batch in first:
        states.append(json.dumps(encode(first.get_state())))
        expected += flat([batch])
    for index in 0, 1, 17, len(states) - 6, len(states) - 1:
        second = iter(batches_of(SOURCES[name](read := []))(1))
        next(second)  # As `fit` does, to know the data.
        second.set_state(decode(json.loads(states[index])))
        assert name not in ("state", "mixed") or len(read) < 70
        assert flat(second) == expected[index + 1 :]


def test_other_examples_at_the_saved_place_are_refused():
    records = [record(x) for x in range(99)]
    first, second = (iter(batches_of(x)) for x in (records, records[:30] + records[31:]))
    list(itertools.islice(first, 25))
    with pytest.raises(ValueError, match="does not have those"):
        second.set_state(first.get_state())


def test_a_late_mistake_is_named_and_a_stream_has_no_split(warnings_of):
    records = [record(x) for x in range(99)]
    with pytest.raises(ValueError, match=r"Example 99: It has 1\d\d tokens"):
        list(batches_of(too_long := [*records, {"prompt": "a" * 99, "completion": "b"}]))
    assert learned_in(batches_of(too_long, overlong="drop")).total() == 99
    assert "1 were dropped" in warnings_of()[-1]
    for count in range(15, 19):  # One of them ends a window.
        with pytest.raises(ValueError, match="are mixed"):
            list(batches_of([*records[:count], record(0, "pairs")]))
    with pytest.raises(TypeError, match="cannot be split"):
        batches_of(records).split(1)


@pytest.mark.slow
def test_ten_times_the_tokens_take_the_same_memory():
    def peak(count):
        tracemalloc.start()
        collections.deque(batches_of(map(record, range(count)), rows=64), maxlen=0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(500)
    assert peak(20_000) < 1.25 * peak(2000)


@pytest.mark.slow
def test_fit_resumes_a_stream_in_its_second_epoch(tmp_path):
    def fit(folder, *callbacks):
        engine, source = SFTEngine(tuned(), optax.adam(0.01)), batches_of(in_shards([]), rows=8)
        history = engine.fit(source, epochs=3, callbacks=callbacks, **saving(tmp_path / folder))
        return snapshot(engine), history

    whole, history = fit("whole")
    with pytest.raises(SystemExit):
        fit("cut", at(len(history) // 2, sigterm))
    assert_same_bits(fit("cut")[0], whole)
