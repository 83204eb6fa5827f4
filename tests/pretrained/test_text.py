"""`text_batches` learns every token of every document once."""

import collections
import itertools
import string
from unittest import mock

import numpy as np
import optax
import pytest

from helpers import assert_same_bits, snapshot
from maxengine import CheckpointError, Checkpoints
from maxengine.post_training import SFTEngine
from maxengine.pretrained import text_batches
from tiny import SMOLLM2, make_tokenizer, tuned

WORDS = np.random.default_rng(0).choice(["ab", "b", "cab", "abab", "\n", "a"], 400)
DOCUMENTS = [" ".join(WORDS), "a b", "cc"]


def merging():
    return make_tokenizer(
        None, [*"abc \n", "ab", " ab", "abab"], [("a", "b"), ("ab", "ab"), (" ", "ab")]
    )


def learned_pairs(batches):
    """Counts each learned token together with the one before it."""
    pairs = collections.Counter()
    for batch in batches:
        for row, place in np.argwhere(batch["loss_mask"]):
            assert batch["positions"][row, place] > 0
            pairs[tuple(batch["tokens"][row, place - 1 : place + 1].tolist())] += 1
    return pairs


def pairs_of(tokenizer, texts):
    rows = [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts]
    return collections.Counter(pair for row in rows for pair in itertools.pairwise(row))


@pytest.mark.parametrize("length", [2, 17, 4000])
def test_each_token_is_learned_once_in_any_length_of_row_and_over_hosts_and_splits(length):
    with mock.patch("maxengine.pretrained.data.text._SECTION", 50):
        hosts = [
            text_batches(DOCUMENTS, merging(), length=length, rows=3, shard=(i, 2)) for i in (0, 1)
        ]
    parts = [part for host in hosts for part in host.split(0.3)]
    assert learned_pairs(x for part in parts for x in part) == pairs_of(merging(), DOCUMENTS)


def test_records_files_and_folders_read_alike(tmp_path):
    (folder := tmp_path / "texts").mkdir()
    for index, text in enumerate(DOCUMENTS):
        (folder / f"{index}.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "texts.csv").write_text("Text\n" + "".join(f'"{x}"\n' for x in DOCUMENTS))
    records = [{"text": text, "url": "x"} for text in [*DOCUMENTS, " "]]
    for source in records, folder, str(folder), sorted(folder.iterdir()), tmp_path / "texts.csv":
        batches = text_batches(source, merging(), length=32, rows=2)
        assert learned_pairs(batches) == pairs_of(merging(), DOCUMENTS)
    with pytest.raises(ValueError, match=r"pathlib\.Path"):
        text_batches([str(folder / "0.txt")], merging(), length=32, rows=2)


def test_the_end_token_stays_text_and_a_written_conversation_is_refused():
    tokenizer = make_tokenizer(alphabet=string.printable)
    [batch] = text_batches(["a<end>b"], tokenizer, length=16, rows=1)
    ids = batch["tokens"][batch["segment_ids"] == 1]
    assert (ids == 2).sum() == 1 and tokenizer.decode(ids) == "a<end>b<end>"
    with pytest.raises(ValueError, match="chat_batches"):
        text_batches(["<s>u a<end>"], tokenizer, length=16, rows=1)
    with pytest.raises(ValueError, match="convert="):
        text_batches([{"body": "a"}], tokenizer, length=16, rows=1)


@pytest.mark.slow
def test_a_long_real_text_has_the_tokens_of_the_whole():
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(SMOLLM2), "".join(topics.values())
    batches = text_batches([text], tokenizer, length=512, rows=64)
    assert len(text) > 4 * 2**16 and learned_pairs(batches) == pairs_of(tokenizer, [text])


@pytest.mark.slow
def test_a_resume_is_exact_and_one_on_other_text_is_refused(tmp_path):
    def run(folder, texts, until_step):
        engine = SFTEngine(tuned(), optax.adam(0.01))
        batches = text_batches(texts, merging(), length=32, rows=4)
        engine.fit(batches, until_step=until_step, checkpoints=Checkpoints(folder, every=9))
        return engine

    run(tmp_path / "a", DOCUMENTS, 7)
    with pytest.raises(CheckpointError, match="check_data=False"):
        run(tmp_path / "a", [*DOCUMENTS[:2], "ca"], 12)
    resumed, straight = run(tmp_path / "a", DOCUMENTS, 12), run(tmp_path / "b", DOCUMENTS, 12)
    assert_same_bits(snapshot(resumed), snapshot(straight))
