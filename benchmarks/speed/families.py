"""A LoRA step on small models with random weights, beside transformers and PEFT on the same.

If $BASELINE is the path of another checkout, that release takes the same steps in turn.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import optax
from safetensors.numpy import save_file

import peers
from maxengine.post_training import SFTEngine
from maxengine.pretrained import Decoder, LoRA, load
from maxengine.pretrained.model.families import read_config
from timing import Runner, interleave, machine, ratio, rounds_and_parts
from tuning import steps_of

ROWS, LENGTH = 2, 512
SHAPE = {"vocab_size": 16_384, "hidden_size": 512, "num_hidden_layers": 8, "head_dim": 64}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2}


def write_random_model(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(SHAPE | config))
    rng, tensors = np.random.default_rng(0), {}

    def make(tensor: Any) -> Any:
        for name in tensor.names:
            tensors[name] = 0.02 * rng.standard_normal(tensor.shape, np.float32)
            tensors[name] += "norm" in name and config["model_type"] == "qwen3_moe"
        return np.zeros(())

    Decoder(read_config(folder), make)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def start(job: dict[str, Any]) -> Runner:
    engine = SFTEngine(load(job["model"], lora=LoRA(8)), optax.adamw(1e-7), clip_norm=1.0)
    tokens = np.array(job["tokens"])
    return steps_of(engine, [{"tokens": tokens, "loss_mask": tokens >= 0}])


def compare(config: dict[str, Any]) -> None:
    tokens = np.random.default_rng(0).integers(SHAPE["vocab_size"], size=(ROWS, LENGTH))
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), config)
        layers = load(folder, lora=LoRA(8)).linear_layers()
        targets = [name for x in layers if x.node.lora_A is not None for name in x.names]
        job = {"model": folder, "tokens": tokens.tolist(), "targets": targets}
        with peers.with_baseline(__file__, job) as runners, peers.in_torch("step", job) as theirs:
            seconds = interleave(runners | theirs, ROUNDS, burst=0, warm_up=2)
    ours = seconds.pop("maxengine")
    print(f"{config['model_type']}: a step takes {statistics.median(ours):.2f} s.")
    for name, each in seconds.items():
        print(f"  Over {name}: {ratio(ours, each)}", flush=True)


def experts() -> None:
    sizes = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    compare({"model_type": "qwen3_moe", "norm_topk_prob": True, **sizes})


def delta_rule() -> None:
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    compare({"model_type": "qwen3_5_text", "intermediate_size": 1536, **heads})


if __name__ == "__main__" and sys.argv[1:] == ["serve"]:
    peers.serve(start)
elif __name__ == "__main__":
    ROUNDS, parts = rounds_and_parts(__doc__, experts, delta_rule)
    print(f"On {machine()}. Ratios are medians, with quartiles.\n")
    for part in parts:
        part()
