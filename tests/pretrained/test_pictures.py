"""Pictures as people have them, and the ways in which examples name them."""

import base64
import csv
import io
import itertools
import json
import struct
import tracemalloc
import zlib
from unittest import mock

import datasets
import jax
import numpy as np
import pytest
from PIL import Image

from drawn import example, picture
from helpers import DATA
from maxengine.pretrained import chat_batches, load
from maxengine.pretrained.data.pixels import upright_rgb
from maxengine.pretrained.data.template import Template
from maxengine.pretrained.rl.prompts import read_prompts

PICTURE, OTHER = picture(30, 17), picture(12, 20)
TEXT = {"prompt": "what is it", "completion": "a cat"}


@pytest.fixture(scope="module")
def processor():
    return load(DATA / "images" / "qwen3_5", images=True).processor


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def read(source, processor, **options):
    return chat_batches(source, processor, **{"length": 128, "rows": 1, "shuffle": False} | options)


def assert_same_batches(found, expected):
    assert expected
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_each_kind_of_file_is_read_as_a_viewer_shows_it():
    pixels, grey = np.asarray(PICTURE), np.asarray(PICTURE.convert("L"))
    (turned := Image.Exif())[0x0112] = 6
    clear = PICTURE.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 30, 5))
    on_white = np.where(np.arange(17)[:, None, None] < 5, 255, pixels)
    on_its_side = PICTURE.transpose(Image.Transpose.ROTATE_90)
    cases = {
        "jpeg": (encoded(PICTURE, "JPEG", quality=100, subsampling=0), pixels, 4),
        "cmyk": (encoded(PICTURE.convert("CMYK"), "JPEG", quality=100), pixels, 4),
        "webp": (encoded(PICTURE, "WEBP", lossless=True), pixels, 0),
        "grey": (encoded(Image.fromarray(grey)), grey[..., None], 0),
        "16 bits": (encoded(Image.fromarray(grey * np.uint16(257))), grey[..., None], 0),
        "transparent": (encoded(clear), on_white, 0),
        "palette": (encoded(Image.new("P", (30, 17)), transparency=0), 255, 0),
        "exif": (encoded(on_its_side, "JPEG", quality=100, subsampling=0, exif=turned), pixels, 4),
    }
    for name, (stored, expected, error) in cases.items():
        for given in stored, Image.open(io.BytesIO(stored)):
            found = np.asarray(upright_rgb(given), int)
            assert found.shape == (17, 30, 3) and np.abs(found - expected).max() <= error, name


def test_every_way_to_name_a_picture_gives_the_same_batch(processor, tmp_path):
    (tmp_path / "pictures").mkdir()
    PICTURE.save(path := tmp_path / "pictures" / "a.png")
    stored, marked = path.read_bytes(), example(None)
    inline = {"url": f"data:image/png;base64,{base64.b64encode(stored).decode()}"}
    of_openai = example(None)
    of_openai["messages"][0]["content"][0] = {"type": "image_url", "image_url": inline}
    (tmp_path / "a.jsonl").write_text(json.dumps(TEXT | {"image": "pictures/a.png"}))
    with (tmp_path / "a.csv").open("w") as file:
        rows = ["Messages", "Images"], [json.dumps(marked["messages"]), '["pictures/a.png"]']
        csv.writer(file).writerows(rows)
    table = datasets.Dataset.from_list([TEXT | {"images": [PICTURE]}])
    table.to_parquet(tmp_path / "a.parquet")
    sources = [
        *([example(x)] for x in (path, str(path), stored, {"bytes": stored, "path": "gone.png"})),
        *([x] for x in (of_openai, marked | {"images": [PICTURE]}, TEXT | {"image": path})),
        [TEXT | {"prompt": "<image>what is it", "images": [path]}],
        *(tmp_path / f"a.{suffix}" for suffix in ("jsonl", "csv", "parquet")),
        table,
        [example(PICTURE) | {"image": PICTURE, "images": [PICTURE]}],
        [TEXT | {"images": str([str(path)]), "file_name": "a.png"}],
        [example(lazy := Image.open(path))],
    ]
    expected = list(read([example(PICTURE)], processor))
    for source in sources:
        processor._kept.clear()
        assert_same_batches(list(read(source, processor)), expected)
    assert lazy.tile  # It has not been decoded.
    lazy.close()
    processor._kept.clear()
    turned = read(table, processor, convert=lambda x: example(x["images"][0].rotate(180)))
    assert_same_batches(list(turned), list(read([example(PICTURE.rotate(180))], processor)))


def huge_png():
    """A header of 81 million pixels, and no pixels."""
    stored = bytearray(encoded(Image.new("1", (1, 1))))
    stored[16:24] = struct.pack(">II", 9000, 9000)
    stored[29:33] = struct.pack(">I", zlib.crc32(stored[12:29]))
    return bytes(stored)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (example("missing.png"), "missing.png' is not a file"),
        (example("http://127.0.0.1:9/a.png"), "never fetched"),
        (example(b"<html>Not found</html>"), "none of JPEG"),
        (example(encoded(PICTURE)[:-200]), "is damaged"),
        (example(huge_png()), "over 80,000,000 pixels"),
        (example(encoded(PICTURE, "GIF", save_all=True, append_images=[OTHER])), "several frames"),
        (example(np.zeros((4, 4, 3))), "Give a path, bytes"),
        (example(picture(900, 2)), "no image of 900 by 2"),
        (
            example(None, None) | {"images": [PICTURE]},
            'places for 2 images, and its "images" has 1',
        ),
        (example(None), 'places for 1 images, and its "images" has 0'),
        (example(PICTURE, answer=[{"type": "image", "image": OTHER}]), 'role "assistant" has an'),
        (TEXT | {"prompt": "<image>what", "images": None}, "places for 1 images"),
        (TEXT | {"img": PICTURE}, 'column "img" has an image'),
        (TEXT | {"image_path": "a.jpg"}, 'column "image_path" has an image'),
        (TEXT | {"prompt": '[{"type": "image", "path": "a"}]'}, "written as JSON"),
        (TEXT | {"prompt": "\ufdd31\ufdd4"}, "noncharacter"),
        (example("data:image/png;base64,abc"), "base64 is damaged"),
        (example(Image.new("F", (20, 20))), "no pixels of 8 or 16 bits"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "index": 1}]}]}, "index 1"),
    ],
)
def test_a_bad_picture_names_its_example_before_any_batch(processor, record, message):
    with pytest.raises(ValueError, match=f"Example 1: .*{message}"):
        read([example(PICTURE), record], processor)


def test_a_file_or_a_setting_that_changes_later_is_refused(tmp_path):
    processor = load(DATA / "images" / "qwen3_5", images=True).processor
    PICTURE.save(path := tmp_path / "a.png")
    batches = read([example(path)], processor)
    picture(30, 17, seed=1).save(path)
    with pytest.raises(ValueError, match=r"Example 0: .* has changed"):
        list(batches)
    processor.limit(4)
    with pytest.raises(ValueError, match="settings have changed"):
        list(batches)


def test_a_part_may_give_its_pictures_index(processor):
    record = example(None, None) | {"images": [OTHER, PICTURE]}
    first, _, second = record["messages"][0]["content"]
    first["index"], second["index"] = 1, 0
    assert_same_batches(
        list(read([record], processor)), list(read([example(PICTURE, OTHER)], processor))
    )


def test_a_data_set_that_is_random_keeps_each_picture_with_its_answer(processor):
    table, seeds = datasets.Dataset.from_list([TEXT]), itertools.count()
    converted = read(table, processor, convert=lambda x: x | {"image": picture(9, 9, next(seeds))})
    processor._kept.clear()
    found = list(converted)
    processor._kept.clear()
    assert_same_batches(found, list(read([example(picture(9, 9, 0))], processor)))
    table.set_transform(lambda x: x | {"image": [picture(9, 9, next(seeds))]})
    with pytest.raises(ValueError, match="random transform"):
        list(read(table, processor))


def test_text_that_looks_like_messages_is_read_as_with_a_tokenizer(processor):
    records = [{"instruction": "sum", "input": '[{"role": "user"}]', "output": "a <image>"}]
    assert (
        read(records, processor).fingerprint.split()[1:]
        == read(records, processor.tokenizer).fingerprint.split()[1:]
    )
    assert "x <image>" not in repr(read([*records, example(PICTURE)], processor))


def test_an_image_token_in_a_text_stays_text(processor):
    [batch] = read([example(PICTURE, question="a <image> tag")], processor)
    assert (batch["tokens"] == 40).sum() == batch["images"].are_here.sum() == 32


def test_a_template_that_drops_an_image_is_refused():
    processor = load(DATA / "images" / "qwen3_5", images=True).processor
    processor.tokenizer.chat_template = processor.tokenizer.chat_template.replace("<image>", "")
    with pytest.raises(ValueError, match="does not write one <image>"):
        read([example(PICTURE)], processor)


def test_a_row_is_never_cut_inside_an_image(processor):
    record = {"messages": example(PICTURE)["messages"] + example(OTHER)["messages"]}
    whole = read([record], processor)
    assert "47 are of 2 images" in repr(whole) and "[32 x <image>]" in repr(whole)
    for length in range(60, whole.counts["longest"], 3):
        batches = read([record], processor, length=length, overlong="cut")
        assert batches.counts["tokens of images"] in (32, 32 + 15)


def test_a_split_keeps_apart_examples_that_differ_only_in_their_pictures(processor):
    records = [example(picture(12, 12, seed % 6)) for seed in range(12)]
    assert [x.examples for x in read(records, processor).split(4)] == [8, 4]


def test_pairs_keep_their_pictures_in_the_prompt(processor):
    pairs = [
        {"prompt": "a", "images": [PICTURE], "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": "b" * 90, "rejected": "c"},
    ]
    [batch] = read(pairs, processor, rows=2)
    assert batch["images"].are_here.sum(axis=1).tolist() == [32, 0]


def test_a_pair_whose_sides_part_before_a_picture_is_refused(processor):
    def pair(chosen, rejected):
        start = example()["messages"]
        return [{"chosen": start + chosen["messages"], "rejected": start + rejected["messages"]}]

    with pytest.raises(ValueError, match="follow different images"):
        read(pair(example(PICTURE), example(OTHER, answer="a dog")), processor)
    sides = (example(PICTURE, OTHER, question=x, answer=x) for x in ("one", "two"))
    with pytest.raises(ValueError, match="differ before an image"):
        read(pair(*sides), processor)


def test_a_file_that_cannot_be_read_names_its_example(processor, tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    with (
        mock.patch.object(type(path), "read_bytes", side_effect=PermissionError("denied")),
        pytest.raises(ValueError, match=r"Example 0: .*cannot be read \(denied"),
    ):
        read([example(path)], processor)


def test_a_stream_resumes_among_pictures(processor):
    records = [example(picture(9, 9, seed)) for seed in range(300)]
    options = {"stream": True, "rows": 7, "length": 256}
    first, second = (iter(read(records, processor, **options)) for _ in range(2))
    seen = sum(int(next(first)["segment_ids"].max(axis=1).sum()) for _ in range(4))
    second.set_state(first.get_state())
    assert_same_batches(rest := list(first), list(second))
    assert seen + sum(x["segment_ids"].max(axis=1).sum() for x in rest) == 300


def test_memory_holds_no_picture(processor):
    def held(count):
        rng = np.random.default_rng(0)
        noise = (
            Image.fromarray(rng.integers(256, size=(200, 200), dtype="u1")) for _ in range(count)
        )
        tracemalloc.start()
        batches = read((example(encoded(x)) for x in noise), processor)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size / batches.examples

    assert held(100) < 200 * 200 / 5


def test_prompts_from_a_data_set_are_read_again_for_the_reward(processor):
    table = datasets.Dataset.from_list([TEXT | {"image": x} for x in (PICTURE, OTHER)])
    prompts = read_prompts(table, Template(processor), None, None, None).kept
    assert [x.given.held for x in prompts] == [None, None]
    again = read_prompts([x.given for x in prompts[::-1]], Template(processor), None, None, None)
    assert [x.record["image"].size for x in again.kept] == [OTHER.size, PICTURE.size]


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "TIFF"])
def test_prompts_set_other_pictures_aside_and_give_them_back_to_the_reward(processor, format):
    judge = object()

    def convert(number):
        stored = encoded(picture(30, 17, number), format)
        return {"judge": judge, "Image": Image.open(io.BytesIO(stored)), "prompt": f"is {number}"}

    prompts = read_prompts([1, 2], Template(processor), convert, None, None)
    again = read_prompts([x.given for x in prompts.kept], Template(processor), None, None, None)
    assert again[1:4] == prompts[1:4]
    del prompts
    for number, prompt in enumerate(again.kept, 1):
        assert prompt.given.held is None and list(prompt.record) == ["judge", "Image", "prompt"]
        assert prompt.record["judge"] is judge and prompt.record["prompt"] == f"is {number}"
        np.testing.assert_array_equal(prompt.record["Image"], convert(number)["Image"])


def test_prompts_hold_no_picture_of_a_file_and_keep_the_records_of_a_list(processor, tmp_path):
    records = [TEXT | {"image": {"bytes": encoded(x), "path": None}} for x in (PICTURE, OTHER)]
    datasets.Dataset.from_list(records).to_parquet(path := tmp_path / "a.parquet")
    from_file, from_list = (
        read_prompts(x, Template(processor), None, None, None).kept for x in (path, records)
    )
    assert [(x.given.held, x.record) for x in from_file] == [(None, x) for x in records]
    assert all(x.record is record for x, record in zip(from_list, records, strict=True))
