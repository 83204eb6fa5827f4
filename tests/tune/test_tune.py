"""`maxengine.tune` and the command, on tiny models."""

import gzip
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import datasets
import huggingface_hub
import matplotlib.pyplot as plt
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import small
from drawn import picture
from helpers import DATA
from maxengine import History, tune
from maxengine.__main__ import main
from maxengine.pretrained import LoRA, export, load
from maxengine.pretrained.data.records import read_records
from maxengine.tune import _data, _sizes
from tiny import logits_of, tuned, with_tokenizer

CHATS = [{"prompt": f"secret {x:o}", "completion": "ab" * (x % 3 + 1)} for x in range(40)]
PAIRS = [{"prompt": x["prompt"], "chosen": x["completion"], "rejected": "c"} for x in CHATS]
REWARD = "def short(example, answer):\n    return -len(answer)\n\n\ndef lone(example):\n    pass\n"


def lines_of(records):
    return "".join(json.dumps(x) + "\n" for x in records)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A user's folder, with a model, data and a reward."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("maxengine.__main__._configure_jax", lambda: None)
    with_tokenizer(tmp_path)
    Path("chats.jsonl").write_text(lines_of(CHATS))
    Path("pairs.jsonl").write_text(lines_of(PAIRS))
    Path("reward.py").write_text(REWARD)
    return tmp_path


def run(line):
    """Returns the message with which the command fails, or else its status."""
    with pytest.raises(SystemExit) as ended:
        main(line.split())
    return ended.value.code


def in_a_process(line, script="from maxengine.__main__ import main; main()"):
    own = {"XDG_CACHE_HOME": os.path.abspath("cache"), "TRACKIO_DIR": os.path.abspath("trackio")}
    command = [sys.executable, "-c", script, *line.split()]
    return subprocess.run(
        command, env=os.environ | own, capture_output=True, text=True, input="a\n"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft llama chat.jsonl", "There is no data at chat.jsonl"),
        ("sft llama llama/chats", "There is no data at llama/chats"),
        ("sft llama pairs.jsonl", "it is for dpo"),
        ("dpo llama chats.jsonl", "it is for sft"),
        ("sft llama reward.py", "reward.py, line 1: This is not JSON"),
        ("sft llama chats.jsonl --length 8", "chats.jsonl, line 1: It has"),
        ("sft llama chats.jsonl --held-out 40", "held_out=40"),
        ("sft llama chats.jsonl --learning-rate 0", "learning_rate=0"),
        ("sft llama chats.jsonl --rows 8 --microbatches 3", "Pass a multiple of 24"),
        ("sft llama chats.jsonl --track wandb", "pip install wandb"),
        ("sft llama chats.jsonl --convert broken.py:f", "broken.py, line 2: KeyError: 'x'"),
        ("grpo llama chats.jsonl --reward reward.py", "Pass file.py:function"),
        ("grpo llama chats.jsonl --reward reward.py:long", "defines no 'long'"),
        ("grpo llama chats.jsonl --reward reward.py:lone", "a function of (example, answer)"),
        ("grpo llama chats.jsonl --n 1", "n=2 or more"),
        ("grpo llama prompts.jsonl", "prompts.jsonl, line 2: It has no answer to match"),
    ],
)
def test_a_mistake_gets_one_message_before_the_weights_are_read(here, line, message):
    Path("llama/model.safetensors").unlink()
    Path("broken.py").write_text("def f(record):\n    return record['x']\n")
    Path("prompts.jsonl").write_text(lines_of([CHATS[0], {"prompt": "b"}]))
    with mock.patch.dict(sys.modules, wandb=None):
        assert message in run(f"{line} --out out")
    assert not Path("out").exists()


def test_a_folder_with_the_users_own_files_is_refused(here):
    Path("README.md").write_text("Mine.")
    assert "would replace README.md" in run("sft llama chats.jsonl --out .")
    export(tuned(here / "llama"), "adapter")
    assert "would replace adapter_config.json" in run("sft adapter chats.jsonl --out adapter")


def test_a_folder_a_pattern_and_a_data_set_give_the_files_examples(here):
    Path("parts/more").mkdir(parents=True)
    Path("parts/a.jsonl").write_text(lines_of(CHATS[:9]))
    Path("parts/more/b.jsonl.gz").write_bytes(gzip.compress(lines_of(CHATS[9:]).encode()))
    Path("parts/notes.txt").write_text("No data.")
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(PAIRS))
    splits["train"] = datasets.Dataset.from_list(CHATS)
    splits.save_to_disk("saved")
    files = ["parts/a.jsonl", "parts/more/b.jsonl.gz"]
    with mock.patch.object(datasets, "load_dataset", {"someone/chats": splits}.get):
        for data in "parts", "parts/**/*", files, Path("saved"), "someone/chats", CHATS:
            assert [x for _, x in read_records(_data.source_of(data))] == CHATS
    Path("parts/test-0.jsonl").write_text("")
    with pytest.raises(ValueError, match="seems to be for evaluation"):
        _data.source_of("parts")


def test_more_microbatches_come_before_a_quantised_base(monkeypatch):
    def report(base, count):
        tried.append((base, count))
        return {"total": {"none": 16, "nf4": 5}[base] + 32 / count, "temporaries": 32 / count}

    expected = {48: ["none 1"], 24: ["none 1", "none 4"], 15: ["none 1", "nf4 1", "nf4 4"]}
    for memory, tries in expected.items():
        tried = []
        monkeypatch.setattr(_sizes, "device_memory", lambda memory=memory: memory)
        chosen = _sizes.first_that_fits(report, ["none", "nf4"], [1, 2, 4, 8])
        assert [f"{x} {y}" for x, y in tried] == tries and chosen[:2] == tried[-1]
    monkeypatch.setattr(_sizes, "device_memory", lambda: 8)
    with pytest.raises(MemoryError, match="quantize=nf4"):
        _sizes.first_that_fits(report, ["none", "nf4"], [1, 2, 4, 8])


@pytest.mark.slow
def test_a_dry_run_fetches_no_weights_and_writes_nothing(here, capsys):
    def download(name, allow_patterns, **_):
        assert not any("safetensors" in pattern for pattern in allow_patterns)
        return here / "llama"

    Path("llama/model.safetensors").unlink()
    spying = mock.patch("maxengine.tune._job.load", wraps=load)
    with mock.patch.object(huggingface_hub, "snapshot_download", download), spying as spy:
        assert run("dpo a/b pairs.jsonl --out out --dry-run") == 0
    assert {x.kwargs.get("remat") for x in spy.call_args_list} == {None}  # `load` chooses.
    plan = capsys.readouterr().out
    assert "learned  'ab" in plan and "A step needs" in plan and not Path("out").exists()


@pytest.mark.slow
def test_sft_then_dpo_then_grpo_on_a_mesh_and_then_an_export(here):
    first = tune.sft("llama", "chats.jsonl", out="sft", learning_rate=0.03)
    assert run("dpo sft pairs.jsonl --out dpo --learning-rate 0.01") == 0
    assert (
        run("grpo dpo chats.jsonl --out grpo --reward reward.py:short --steps 2 --max-tokens 8")
        == 0
    )
    facts = {x: json.loads(Path(x, "facts.json").read_text()) for x in ("sft", "dpo", "grpo")}
    assert first["eval/loss"][-1] == facts["sft"]["after"]["loss"] < facts["sft"]["before"]["loss"]
    assert (
        facts["dpo"]["after"]["loss"] < facts["dpo"]["before"]["loss"] == pytest.approx(np.log(2))
    )
    assert "refilled" in History.load("grpo/run") and Path("grpo/plot.png").exists()
    assert plt.gcf().axes[0].lines[-1].get_ydata()[0] == facts["grpo"]["before"]["reward"]
    assert "pipeline_tag: text-generation" in Path("grpo/README.md").read_text()

    assert run("export grpo --out merged --merge") == 0
    np.testing.assert_allclose(logits_of(load("merged")), logits_of(load("grpo")), atol=1e-3)
    for card in (Path(x, "README.md").read_text() for x in ("sft", "grpo", "merged")):
        assert "| held out | 8 |" in card and "| seed | 0 |" in card
        assert not any(x in card for x in ("secret", str(here), "llama", "chats", "reward.py"))
    assert "has another README.md" in run("export sft --out merged --merge")
    assert "would replace the adapter" in run("export grpo --out sft --merge")

    assert "rank=16, and this one has rank=4" in run("sft llama chats.jsonl --out sft --rank 4")
    assert "command=sft" in run("dpo llama pairs.jsonl --out sft")
    Path("chats.jsonl").write_text(lines_of(CHATS[1:]))
    assert "a run on other data" in run("sft llama chats.jsonl --out sft")


KILLED = """
import os, signal
from maxengine.__main__ import main
from maxengine._history.progress import Progress
import trackio

def show(self, row):
    if row["step"] == 9:
        trackio.finish()
        os.kill(os.getpid(), signal.SIGKILL)

Progress.show = show
main()
"""


@pytest.mark.slow
def test_killed_and_run_again_the_command_gives_the_same_adapter_and_tracks_once(here):
    from trackio.sqlite_storage import SQLiteStorage

    failed = in_a_process("sft ./nothing/here chats.jsonl --out cut")
    assert failed.returncode == 1 and "traceback" not in failed.stderr.lower()
    line = "sft llama chats.jsonl --out cut --length 64 --rows 1 --track trackio"
    assert in_a_process(line, KILLED).returncode == -signal.SIGKILL
    assert "Resumed from step" in in_a_process(line).stderr
    assert in_a_process("sft --config cut/settings.yaml --out whole").returncode == 0
    for name in "adapter_model.safetensors", "README.md", "settings.yaml":
        assert read(Path("cut", name)) == read(Path("whole", name))
    assert yaml.safe_load(Path("cut/settings.yaml").read_text())["length"] == 64
    assert any(Path("cache/maxengine/compiled").iterdir())

    history = History.load("whole/run")
    with mock.patch("trackio.sqlite_storage.TRACKIO_DIR", here / "trackio"):
        [name] = SQLiteStorage.get_runs("maxengine")
        steps = [x["step"] for x in SQLiteStorage.get_logs("maxengine", name) if "eval/loss" in x]
    assert steps == [0, *history["step"][np.isfinite(history["eval/loss"])]]
    assert in_a_process("chat cut --max-tokens 3").stdout.endswith("\n")


def read(path):
    """safetensors writes its metadata in any order."""
    if path.suffix != ".safetensors":
        return path.read_text()
    return {name: x.tobytes() for name, x in load_file(path).items()}


@pytest.mark.slow
def test_a_job_that_failed_before_its_first_step_may_start_with_other_settings(here):
    Path("late.py").write_text("calls = [0] * 8\n\n\ndef f(x, y):\n    return calls.pop()\n")
    line = "grpo llama chats.jsonl --out out --max-tokens 4 --steps 1 --reward"
    assert "late.py, line 5" in run(f"{line} late.py:f") and Path("out/run/0").exists()
    assert run(f"{line} reward.py:short --rank 2") == 0


@pytest.mark.slow
def test_the_data_turns_images_on(here, monkeypatch, capsys):
    Path("data").mkdir()
    records = []
    for number in range(12):
        picture(20 + number, 20).save(f"data/{number}.png")
        records.append({"image": f"{number}.png", "prompt": "what", "completion": "a cat"})
    Path("data/a.jsonl").write_text("\n".join(map(json.dumps, records)))
    base = DATA / "images" / "gemma4"
    assert run(f"sft {base} data --out sft --learning-rate 0.03") == 0
    assert "are of 10 images" in capsys.readouterr().out
    facts = json.loads(Path("sft/facts.json").read_text())
    assert facts["after"]["loss"] < facts["before"]["loss"]
    assert facts["counts"]["tokens of images"] <= 70 * facts["counts"]["images"] == 700
    assert run("grpo sft data --out grpo --reward reward.py:short --steps 1 --max-tokens 4") == 0
    assert " x <image>]" in capsys.readouterr().out
    for out in "sft", "grpo":
        assert "pipeline_tag: image-text-to-text" in Path(out, "README.md").read_text()
    picture(20, 20, seed=1).save("data/1.png")
    assert "other data" in run("grpo sft data --out grpo --reward reward.py:short --dry-run")
    monkeypatch.setattr("sys.stdin", io.StringIO("what\n"))
    assert run("chat grpo --image data/0.png --max-tokens 2") == 0


def test_an_option_or_a_picture_that_the_model_cannot_take_is_refused(here):
    picture(20, 20).save("a.png")
    Path("a.jsonl").write_text(lines_of([x | {"image": "a.png"} for x in CHATS]))
    for command in "sft", "grpo":
        message = run(f"{command} llama a.jsonl --out out")
        assert "a.jsonl, line 1" in message and "model_type='llama', for which images" in message
        assert "images=True" not in message
    assert "has no images" in run("sft llama chats.jsonl --out out --image-tokens 9")
    export(load("llama", quantize="nf4", lora=LoRA(2)), "on_nf4")
    assert "base is in nf4" in run("sft on_nf4 chats.jsonl --out out --quantize none")


@pytest.mark.slow
def test_a_job_that_fits_only_in_nf4_says_so_and_its_adapter_loads_so(here, monkeypatch, capsys):
    base = small.written("qwen3", Path("small"), intermediate_size=8192, dtype="bfloat16")
    monkeypatch.setattr(_sizes, "device_memory", lambda: limit)
    needs, first_that_fits = {}, _sizes.first_that_fits

    def with_little_memory(report, bases, counts):
        nonlocal limit
        needs.update({x: report(x, counts[-1])["total"] for x in bases})
        limit = needs["none"] - 1
        return first_that_fits(report, bases, counts)

    limit = 2**40
    monkeypatch.setattr(_sizes, "first_that_fits", with_little_memory)
    assert run(f"sft {base} chats.jsonl --out tuned --epochs 1 --length 64 --rows 8") == 0
    assert "nf4  (the base is quantised, or a step would not fit)" in capsys.readouterr().out
    assert load("tuned").quantize == "nf4"
