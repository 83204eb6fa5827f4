"""Has bitsandbytes and transformers write quantised folders, and the values that they unpack.

`make fixtures` runs it, in PyTorch's environment.
"""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import load_file, save_file

from with_torch import DATA, RECENT_MODELS, SHAPE, outputs, randomize

PACKED = DATA.with_name("packed")
Auto = transformers.AutoModelForCausalLM


def random_model(family, **switches):
    model = Auto.from_config(transformers.AutoConfig.for_model(family, **SHAPE | switches))
    randomize(model.parameters())
    return model


def save_values(name, model):
    """Saves a model with plain weights, as transformers names its tensors."""
    with tempfile.TemporaryDirectory() as folder:
        model.float().save_pretrained(folder)
        values = load_file(Path(folder, "model.safetensors"))
    np.savez_compressed(PACKED / name / "values.npz", logits=outputs(model), **values)


def write_nf4(name, **options):
    """Rows of 96 and 24 entries, so that bitsandbytes' blocks of 64 run across them."""
    plain = random_model("llama", hidden_size=96, num_attention_heads=2, head_dim=4)
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", **options
    )
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        Auto.from_pretrained(folder, quantization_config=settings).save_pretrained(PACKED / name)
    for path, x in Auto.from_pretrained(PACKED / name).named_parameters():
        if getattr(x, "quant_state", None):
            plain.get_parameter(path).data = dequantize_4bit(x.data, x.quant_state)
    save_values(name, plain)
    return plain


def write_adapter(plain):
    options = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["v_proj"])
    model = peft.get_peft_model(Auto.from_pretrained(PACKED / "nf4_double"), options)
    randomize(x for x in model.parameters() if x.requires_grad)
    model.save_pretrained(folder := PACKED / "adapter")
    np.save(folder / "logits.npy", outputs(peft.PeftModel.from_pretrained(plain, folder)))
    (folder / "README.md").unlink()
    edit(folder / "adapter_config.json", base_model_name_or_path="nf4_double")


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings, indent=2))


def write_packed(name, model, settings, pack, unpacking):
    """transformers packs these two only on a GPU, so the codes are random and it unpacks them."""
    model.save_pretrained(folder := PACKED / name)
    tensors = {}
    for key, x in load_file(folder / "model.safetensors").items():
        tensors |= pack(key, x) or {key: x}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", quantization_config=settings)
    unpacked = Auto.from_pretrained(folder, quantization_config=unpacking, dtype=torch.float32)
    model.load_state_dict(unpacked.state_dict())
    save_values(name, model)


def in_fp8(name, x):
    if name.endswith("_proj.weight"):
        scales = 0.01 + 0.02 * torch.rand(len(x) // 4, x.shape[1] // 8)
        return {name: (50 * x).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def in_mxfp4(name, x):
    if name.endswith("_proj") and x.ndim == 3:
        shape = len(x), x.shape[2], x.shape[1] // 32
        return {
            f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(120, 125, shape, dtype=torch.uint8),
        }


if __name__ == "__main__":
    shutil.rmtree(PACKED, ignore_errors=True)
    torch.manual_seed(0)
    write_nf4("nf4_with_a_plain_layer", llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"])
    write_adapter(write_nf4("nf4_double", bnb_4bit_use_double_quant=True))
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 8]}
    model = random_model("qwen3_moe", **copy.deepcopy(RECENT_MODELS["qwen3_moe"][1]))
    unpacking = transformers.FineGrainedFP8Config(weight_block_size=(4, 8), dequantize=True)
    write_packed("fp8", model, fp8, in_fp8, unpacking)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 3, "head_dim": 4}
    model = random_model("gpt_oss", **copy.deepcopy(RECENT_MODELS["gpt_oss"][1]) | sizes)
    unpacking = transformers.Mxfp4Config(dequantize=True)
    write_packed("mxfp4", model, {"quant_method": "mxfp4"}, in_mxfp4, unpacking)
