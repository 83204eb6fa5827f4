"""Has transformers and PEFT write the fixtures, and load what `export` writes.

It needs PyTorch, so `make fixtures` and `make test-torch` run it in an environment of its own.

    with_torch.py fixtures
    with_torch.py outputs FOLDER...    # Saves each folder's outputs beside it.
    with_torch.py answers FOLDER...    # Saves each folder's answer to a question beside it.
    with_torch.py adapters FOLDER      # Writes PEFT's adapters of several kinds there.
"""

import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

DATA = Path(__file__).parents[1] / "data" / "pretrained"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.random.default_rng(0).integers(1, 40, (2, 12))
SHAPE = {
    **{"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64},
    **{"bos_token_id": 1, "eos_token_id": [2, 3], "pad_token_id": 0},
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 100.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
ROPES = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 9.0}}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 8, "tie_word_embeddings": False}),
    "llama_biased": (
        "llama",
        {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ),
    "mistral": ("mistral", {"sliding_window": 4, "hidden_act": "relu"}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 8, "attention_bias": True}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 8, "query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0}
        | {"rope_parameters": ROPES, **MIXED},
    ),
}


def randomize(parameters):
    """New biases, norms and adapters are 0 or 1, which would hide their being left out."""
    with torch.no_grad():
        for x in parameters:
            x.add_(0.3 * torch.randn_like(x))


def outputs(model, tokens=TOKENS):
    with torch.no_grad():
        return model.eval()(torch.tensor(tokens)).logits.numpy()


def write_fixtures():
    shutil.rmtree(DATA, ignore_errors=True)
    torch.manual_seed(0)
    expected = {"tokens": TOKENS}
    for name, (family, switches) in MODELS.items():
        config = transformers.AutoConfig.for_model(family, **SHAPE, **switches)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        randomize(model.parameters())
        model.save_pretrained(DATA / name, max_shard_size=8000 if name == "llama3" else 10**9)
        expected[name] = outputs(model)

    base = transformers.AutoModelForCausalLM.from_pretrained(DATA / "llama")
    options = {"r": 2, "lora_alpha": 6, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]}
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    randomize(x for x in model.parameters() if x.requires_grad)
    model.save_pretrained(DATA / "adapter")
    expected["adapter"] = outputs(model)
    (DATA / "adapter" / "README.md").unlink()
    settings = DATA / "adapter" / "adapter_config.json"
    anywhere = json.loads(settings.read_text()) | {"base_model_name_or_path": "tiny/llama"}
    settings.write_text(json.dumps(anywhere, indent=2))

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    ids = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
    expected |= {"smollm2_tokens": np.array(ids), "smollm2": outputs(model, ids)[..., ::256]}
    np.savez(DATA / "logits.npz", **expected)


def write_adapters(parent):
    """Saves adapters that also train the embedding or the head, each with its outputs beside it."""
    kinds = {
        "tables": {"modules_to_save": ["embed_tokens", "lm_head"]},
        "head": {"modules_to_save": ["lm_head"]},
        "tokens": {"trainable_token_indices": [7, 3]},
        "grown": {"trainable_token_indices": {"embed_tokens": [5, 41]}},
    }
    for name in "llama", "llama3":  # One ties its head, and one does not.
        for kind, options in kinds.items():
            base = transformers.AutoModelForCausalLM.from_pretrained(DATA / name)
            if kind == "grown":
                base.resize_token_embeddings(42)
            config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], **options)
            model = peft.get_peft_model(base, config)
            randomize(x for x in model.parameters() if x.requires_grad)
            model.save_pretrained(parent / f"{name}-{kind}", save_embedding_layers=kind == "grown")
            np.save(parent / f"{name}-{kind}.npy", outputs(model))


def load(folder, **options):
    if (folder / "adapter_config.json").exists():
        if options:
            return peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, **options)
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def outputs_of(folder):
    """Returns a model's logits, or a reward model's scores of two conversations in one batch."""
    if not folder.name.startswith("reward"):
        return outputs(load(folder))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in [("a", "<think>b"), ("cd", "efg h")]
    ]
    tokens = tokenizer.apply_chat_template(chats, padding=True)["input_ids"]
    return outputs(load(folder, num_labels=1, pad_token_id=tokenizer.pad_token_id), tokens)


def write_answer(folder):
    """Saves what a model answers when nothing but its own settings stop it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "What is 2 + 2?"}]
    given = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    [ids] = load(folder).generate(**given, max_new_tokens=40, do_sample=False)
    answer = tokenizer.convert_ids_to_tokens(ids[given["input_ids"].shape[1] :])
    folder.with_suffix(".json").write_text(json.dumps(answer))


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*Found (missing|unexpected) adapter keys")
    command, *folders = sys.argv[1], *map(Path, sys.argv[2:])
    if command == "fixtures":
        write_fixtures()
    for folder in folders:
        if command == "outputs":
            np.save(folder.with_suffix(".npy"), outputs_of(folder))
        else:
            {"adapters": write_adapters, "answers": write_answer}[command](folder)
