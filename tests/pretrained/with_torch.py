"""Has transformers and PEFT write the fixtures, and load what `export` writes.

It needs PyTorch, so `make fixtures` and `make test-torch` run it in an environment of its own.

    with_torch.py fixtures
    with_torch.py family NAME...       # Writes the fixtures of these models alone.
    with_torch.py outputs FOLDER...    # Saves each folder's outputs beside it.
    with_torch.py answers FOLDER...    # Saves each folder's answer to a question beside it.
    with_torch.py adapters FOLDER      # Writes PEFT's adapters of several kinds there.
"""

import copy
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import load_file, save_file

DATA = Path(__file__).parents[1] / "data" / "pretrained"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.random.default_rng(0).integers(1, 40, (2, 12))
LONG_TOKENS = np.random.default_rng(1).integers(
    1, 40, (2, 150)
)  # Over two of a delta rule's chunks.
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
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN |= {"rope_theta": 300.0, "beta_fast": 4}
EXPERTS = {"num_experts": 6, "moe_intermediate_size": 8}
QWEN_EXPERTS = EXPERTS | {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
QWEN3_5 = {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 16, "patch_size": 2, "num_position_embeddings": 4}
VISION = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
VISION |= {"num_attention_heads": 2}
GEMMA4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 5,
    "vocab_size_per_layer_input": 40,
}
RECURRENT, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
# For each: the family, the switches of its language model, and those of a model around that.
RECENT_MODELS = {
    "qwen3_moe": (
        "qwen3_moe",
        QWEN_EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [0], "rope_parameters": YARN},
        None,
    ),
    "qwen3_5": (
        "qwen3_5",
        QWEN3_5
        | {"num_hidden_layers": 4, "layer_types": [RECURRENT, FULL] * 2}
        | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
        {"vision_config": QWEN_VISION, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        QWEN3_5
        | QWEN_EXPERTS
        | {"layer_types": [RECURRENT, FULL], "shared_expert_intermediate_size": 12},
        {"vision_config": QWEN_VISION},
    ),
    "gemma3_with_vision": (
        "gemma3",
        {"head_dim": 8, "query_pre_attn_scalar": 5, **MIXED}
        | {"rope_parameters": ROPES | {FULL: YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}},
        {"vision_config": VISION | {"image_size": 4}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "gemma4",
        GEMMA4
        | {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True}
        | {"final_logit_softcapping": 3.0, "use_bidirectional_attention": "vision"},
        {
            "vision_config": VISION
            | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
        | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1},
        None,
    ),
    "gemma4_unified": (
        "gemma4_unified",
        {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "layer_types": [SLIDING, FULL]}
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "final_logit_softcapping": 3.0,
        },
        {
            "vision_config": {
                "patch_size": 2,
                "mm_embed_dim": 8,
                "mm_posemb_size": 4,
                "output_proj_dims": 8,
            }
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 8, "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 12}
        | {"sliding_window": 5, "swiglu_limit": 1.5, "router_aux_loss_coef": 0.5}
        | {"rope_parameters": YARN | {"truncate": False}},
        None,
    ),
}
# Real folders hold tensors like these, which transformers does not load.
UNUSED = {
    "qwen3_5": "mtp.fc.weight",
    "gemma4": "model.language_model.layers.4.self_attn.k_proj.weight",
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

    for name in RECENT_MODELS:
        expected[name] = outputs(write_recent_model(name))
    np.savez(DATA / "logits.npz", **expected)
    for name in MODELS | RECENT_MODELS:
        write_step(name)


def write_family(folder):
    torch.manual_seed(0)
    logits = {folder.name: outputs(write_recent_model(folder.name))}
    np.savez(DATA / "logits.npz", **dict(np.load(DATA / "logits.npz")) | logits)
    write_step(folder.name)


def write_recent_model(name):
    family, switches, outer = RECENT_MODELS[name]
    text = copy.deepcopy(SHAPE | {"max_position_embeddings": 256} | switches)
    settings = text if outer is None else {"text_config": text, **outer}
    config = transformers.AutoConfig.for_model(family, **settings)
    kind = "AutoModelForCausalLM" if outer is None else "AutoModelForImageTextToText"
    model = getattr(transformers, kind).from_config(config, attn_implementation="eager")
    randomize(model.parameters())
    randomize(x for key, x in model.named_buffers() if key.endswith("layer_scalar"))
    for key, x in model.named_parameters():
        if key.endswith("A_log"):  # Slow fading, so that a chunk's state matters to the next.
            x.data = torch.linspace(-6, 0, len(x))
        if key.endswith("q_norm.weight") and "gemma4" in name:
            x.data *= 0.3  # Gemma 4 does not scale its scores, and sharp ones magnify rounding.
    model.save_pretrained(DATA / name)
    if name in UNUSED:
        path = DATA / name / "model.safetensors"
        save_file(load_file(path) | {UNUSED[name]: np.ones((8, 16), "f4")}, path, {"format": "pt"})
    return model


def write_step(name):
    """Saves the logits of long rows, and the tensors after a step of SGD on them at a rate of 1."""
    model, tokens = load(DATA / name).eval(), torch.tensor(LONG_TOKENS)
    is_balanced = name in ("qwen3_moe", "qwen3_5_moe", "gpt_oss")
    balancing = {"output_router_logits": True} if is_balanced else {}
    result = model(tokens, labels=tokens, **balancing)
    result.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = load_file(Path(folder, "model.safetensors"))
    results = {"logits": result.logits[:, ::7].detach(), "loss": result.loss.detach()}
    np.savez_compressed(DATA / name / "stepped.npz", tokens=LONG_TOKENS, **results, **tensors)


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
        base = Path(peft.PeftConfig.from_pretrained(folder).base_model_name_or_path)
        if base.name in RECENT_MODELS:  # In the class that the folder names.
            return peft.PeftModel.from_pretrained(load(base), folder)
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def outputs_of(folder):
    """Returns a model's logits, or a reward model's scores of two conversations in one batch."""
    if folder.name.startswith("classifier"):
        return outputs(load(folder, num_labels=5))
    if not folder.name.startswith("reward"):
        return outputs(load(folder))
    # AutoTokenizer would give Qwen3.5 its own class, which cannot read the tests' alphabet.
    kind = (
        transformers.TokenizersBackend if "qwen3_5" in folder.name else transformers.AutoTokenizer
    )
    tokenizer, model = kind.from_pretrained(folder), load(folder, num_labels=1)
    if (folder / "adapter_config.json").exists():  # As the docs say.
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in [("a", "<think>b"), ("cd", "efg h")]
    ]
    tokens = tokenizer.apply_chat_template(chats, padding=True)["input_ids"]
    return outputs(model, tokens)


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
            {"adapters": write_adapters, "answers": write_answer, "family": write_family}[command](
                folder
            )
