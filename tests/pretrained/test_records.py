"""A file reads alike however it was saved, or its error names the cause."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from maxengine.pretrained.data.forms import example_in
from maxengine.pretrained.data.records import read_records
from tiny import exchange

TEXTS = [("Où\u2028, then; why?", 'A "b"\nc'), ("2 + 2", "4")]
LINES = [{"prompt": prompt, "completion": completion} for prompt, completion in TEXTS]
CHATS = [exchange(*texts) for texts in TEXTS]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(rows=TEXTS, header=("prompt", "completion"), delimiter=","):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([header, *rows])
    return file.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def messages_in(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [example_in(x).conversations[0].messages for _, x in read_records(folder / name)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data", jsonl(LINES).encode("utf-8-sig")),
        ("data.jsonl", jsonl(LINES).encode("utf-16")),
        ("data.jsonl", "".join("\ufeff" + jsonl([x]) for x in LINES)),
        ("data.json", "\n" + jsonl(LINES).replace("\n", "\r\n \r\n").strip()),
        ("data.jsonl", json.dumps(LINES, indent=2).encode("utf-8-sig")),
        ("data.json", json.dumps(LINES)),
        ("data.jsonl", jsonl(CHATS)),
        ("data.json", "[\n" + ",\n".join(map(json.dumps, CHATS)) + "\n]"),
        ("data.csv", table()),
        ("DATA.CSV", table(header=[" Prompt", "COMPLETION "]).encode("utf-8-sig")),
        ("data.csv", table(delimiter=";")),
        ("data.csv", "sep=;\r\n" + table(delimiter=";")),
        ("data.csv", "Our data,\r\n,\r\n\r\n" + table([TEXTS[0], ("", ""), (), TEXTS[1]])),
        ("data.csv", table(TEXTS[:1]) + table(TEXTS[1:])),
        (
            "data.csv",
            table([(n, *x, "") for n, x in enumerate(TEXTS)], ["", "question", "answer", ""]),
        ),
        ("data.csv", table([[json.dumps(x)] for x in CHATS], ["messages"])),
        ("data.tsv", table(delimiter="\t").encode("utf-16")),
        ("data.parquet", parquet(LINES)),
        ("data.parquet", parquet([{"messages": x} for x in CHATS])),
    ],
    ids=lambda x: x if isinstance(x, str) and x.lower().startswith("data") else "",
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, name, content):
    assert messages_in(tmp_path, name, content) == CHATS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.jsonl", b'{"prompt": "caf\xe9"}', "not UTF-8"),
        ("data.csv", b"prompt,completion\ncaf\xe9,b", "not UTF-8"),
        ("data.json", json.dumps(LINES, indent=2)[:-9], "line 8: This is not JSON"),
        ("data.txt", table(), "must end in .csv"),
        ("data.csv", "prompt,completion\na,b\nc,d, e\n", "line 3: It has 3 cells"),
        ("data.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: The table cannot be read"),
        ("data.csv", "prompt,prompt\na,b\n", 'Two columns are named "prompt"'),
        ("data.csv", ",prompt,completion,\nstory,a,b,\n", "column with no name"),
        ("data.csv", "q;a\n1;2\n", r"fields \['q', 'a'\].*convert="),
        ("data.parquet", parquet(LINES)[:-9], "Download or save it again"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 40 else "",
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        messages_in(tmp_path, name, content)


@pytest.mark.parametrize(("header", "answer"), [("prompt, answer", "b"), ("prompt,answer", " b")])
def test_a_space_after_a_separator_is_text_unless_the_header_has_it_too(tmp_path, header, answer):
    (path := tmp_path / "data.csv").write_text(f"{header}\na, b\n")
    assert [record for _, record in read_records(path)] == [{"prompt": "a", "answer": answer}]
