"""Has transformers and PEFT write tiny models that take images, and run any such folder.

torch_images.py fixtures
torch_images.py outputs FOLDER...    # Saves its logits for `drawn.examples()` beside it.
torch_images.py answers FOLDER FILE  # Saves its answers to the prompts in a JSON Lines file.
"""

import importlib
import json
import shutil
import string
import sys
import types
from pathlib import Path

import numpy as np
import peft
import tokenizers
import torch
import transformers
from PIL import Image

from with_torch import DATA, FULL, GEMMA4, QWEN3_5, RECURRENT, SHAPE, SLIDING, randomize

sys.path.append(str(Path(__file__).parents[1]))
import drawn

IMAGES = DATA.with_name("images")
Auto = transformers.AutoModelForImageTextToText
OF_IMAGES = ["<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>"]
OF_IMAGES += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# It takes only lists of parts, as those of the first SmolVLMs do.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}{% for x in m.content %}"
    "{{ IMAGE if x.type == 'image' else x.text }}{% endfor %}<end>\n{% endfor %}"
    "{{ '<s>a' if add_generation_prompt }}"
)
TEXT = SHAPE | {"vocab_size": 64, "max_position_embeddings": 512}
VISION = {"hidden_size": 16, "intermediate_size": 12, "patch_size": 2}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
MROPE = {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.75}
MODELS = {
    "idefics3": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION
        | LAYERS
        | {"image_size": 38, "patch_size": 3},  # With pixels left over.
        "scale_factor": 3,
    },
    "qwen3_5": {
        "text_config": TEXT
        | QWEN3_5
        | {
            "layer_types": [RECURRENT, FULL],
            "rope_parameters": MROPE | {"mrope_section": [3, 2, 1]},
        },
        "vision_config": VISION
        | {"depth": 2, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 25},
    },
    "gemma4": {
        "text_config": TEXT
        | GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64}
        | {"use_bidirectional_attention": "vision", "sliding_window": 40},
        "vision_config": VISION
        | LAYERS
        | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 64}
        | {"use_clipped_linears": True, "standardize": True},
        "boi_token_id": 41,
        "eoi_token_id": 42,
    },
}
SETTINGS = {
    "idefics3": (
        "Idefics3",
        {"size": {"longest_edge": 76}, "max_image_size": {"longest_edge": 38}},
    ),
    "qwen3_5": ("Qwen2VL", {"size": {"shortest_edge": 64, "longest_edge": 900}, "patch_size": 2}),
    "gemma4": ("Gemma4", {"max_soft_tokens": 70, "patch_size": 2}),
}


def write_tokenizer(name):
    special = ["<pad>", "<s>", "<end>", "<eot>"]
    tokens = [*special, *string.ascii_lowercase, *"01234567\u0120\u010a", *OF_IMAGES, *"<>/"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(tokens)}, []))
    # Qwen's own class of tokenizer is used whatever the folder says, and it reads bytes.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special + OF_IMAGES)
    template = TEMPLATE.replace(
        "IMAGE", "'<boi><image><eoi>'" if name == "qwen3_5" else "'<image>'"
    )
    options = {"tokenizer_object": backend, "eos_token": "<end>", "chat_template": template}
    transformers.TokenizersBackend(**options).save_pretrained(IMAGES / name)


def inputs_for(folder, family, example):
    """Two of the processors need torchvision for videos, so their parts are called in turn."""
    messages = [dict(x) for x in example["messages"]]
    images = [x["image"] for x in messages[0]["content"] if "image" in x]
    messages[1]["content"] = [{"type": "text", "text": messages[1]["content"]}]
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    settings = getattr(transformers, f"{SETTINGS[family][0]}ImageProcessorPil").from_pretrained(
        folder
    )
    more = {"return_row_col_info": True} if family == "idefics3" else {}
    found = settings([images], **more)

    module, name = ("qwen3_vl", "Qwen3VL") if family == "qwen3_5" else (family, SETTINGS[family][0])
    kind = vars(importlib.import_module(f"transformers.models.{module}.processing_{module}"))
    processor = types.SimpleNamespace(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
    processor.fake_image_token, processor.global_image_tag = OF_IMAGES[3:5]
    processor.image_processor, processor.image_seq_len = settings, 16
    text, *later = tokenizer.apply_chat_template(messages, tokenize=False).split("<image>")
    for index, after in enumerate(later):
        text += kind[f"{name}Processor"].replace_image_token(processor, found, index) + after
    ids = torch.tensor([tokenizer.encode(text)])
    unused = "rows", "cols", "num_soft_tokens_per_image"
    inputs = {key: torch.tensor(x) for key, x in found.items() if key not in unused}
    return inputs | {"input_ids": ids} | ({} if more else {"mm_token_type_ids": (ids == 40).int()})


def load(folder):
    if not (folder / "adapter_config.json").exists():
        model, report = Auto.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
        assert not any(report.values()), report
        return model
    base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    return peft.PeftModel.from_pretrained(Auto.from_pretrained(base, dtype=torch.float32), folder)


def outputs(model, folder):
    found = {}
    for index, example in enumerate(drawn.examples()):
        inputs = inputs_for(folder, model.config.model_type, example)
        found[f"ids{index}"] = inputs["input_ids"][0]
        found[f"logits{index}"] = model.eval()(**inputs).logits[0].detach().flip(0)[::5]
    return found


def write_fixture(name):
    folder = IMAGES / name
    config = transformers.AutoConfig.for_model(name, image_token_id=40, **MODELS[name])
    model = Auto.from_config(config, attn_implementation="eager")
    randomize(model.parameters())
    for key, x in [*model.named_parameters(), *model.named_buffers()]:
        if key.endswith(("_min", "_max")):
            x.data = (1 + torch.rand(())) * (-1 if key.endswith("_min") else 1)
        elif key.endswith(("std_bias", "std_scale")):
            x.data = torch.randn_like(x)
        elif key.endswith("q_norm.weight") and name == "gemma4":
            x.data *= 0.3  # As in with_torch.py.
    model.save_pretrained(folder)
    write_tokenizer(name)
    kind, settings = SETTINGS[name]
    getattr(transformers, f"{kind}ImageProcessorPil")(**settings).save_pretrained(folder)

    targets = r".*(language|text)_model.*\.(q_proj|up_proj)"
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))
    randomize(x for x in model.parameters() if x.requires_grad)
    model.save_pretrained(folder / "adapter")
    (folder / "adapter" / "README.md").unlink()
    expected = outputs(model, folder)
    inputs = inputs_for(folder, name, drawn.examples()[1])
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[:, -7:-1] = inputs["input_ids"][:, -7:-1]  # "a cat<end>"
    model(**inputs, labels=labels).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    stepped = peft.get_peft_model_state_dict(model)
    np.savez_compressed(folder / "expected.npz", **expected, **stepped)


def write_answers(folder, file):
    """Uses transformers' own processor, as a user of the folder would."""
    processor, model, found = transformers.AutoProcessor.from_pretrained(folder), load(folder), {}
    answers = []
    for index, record in enumerate(map(json.loads, file.read_text().splitlines())):
        image = {"type": "image", "image": Image.open(file.parent / record["image"])}
        question = [
            {"role": "user", "content": [image, {"type": "text", "text": record["prompt"]}]}
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        inputs = processor.apply_chat_template(question, return_tensors="pt", **options)
        greedy = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(**inputs, max_new_tokens=12, **greedy)
        found |= {f"ids{index}": inputs["input_ids"][0], f"logits{index}": result.logits[0][0]}
        ids = result.sequences[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(ids, skip_special_tokens=True))
    np.savez(file.with_suffix(".npz"), answers=answers, **found)


if __name__ == "__main__":
    command, *paths = sys.argv[1], *map(Path, sys.argv[2:])
    if command == "fixtures":
        shutil.rmtree(IMAGES, ignore_errors=True)
        torch.manual_seed(0)
        for family in MODELS:
            write_fixture(family)
    elif command == "answers":
        write_answers(*paths)
    for path in paths if command == "outputs" else ():
        np.savez(path.with_suffix(".npz"), **outputs(load(path), path))
