"""PyTorch's side of the benchmarks. It reads its data, and then numbers of steps to take."""

import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def next_turn() -> int:
    print("\nready", flush=True)
    return int(sys.stdin.readline() or sys.exit())


class Turns(transformers.TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.left = next_turn()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.left = self.left - 1 or next_turn()


def train(task: str, data: dict[str, Any], model: Any, folder: str) -> None:
    import trl
    from datasets import Dataset

    settings = {"max_steps": 10**6, "learning_rate": 1e-7, "report_to": [], "use_cpu": True}
    settings |= {"bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
    settings |= {"save_strategy": "no", "logging_strategy": "no", **data["settings"]}
    lora = peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    parts = {"peft_config": lora if data.get("lora", True) else None, "callbacks": [Turns()]}
    if task == "GRPO":
        parts["reward_funcs"] = lambda completions, **_: [len(str(x)) for x in completions]
    config = getattr(trl, f"{task}Config")(folder, **settings)
    dataset = Dataset.from_list(data["rows"])
    getattr(trl, f"{task}Trainer")(model, args=config, train_dataset=dataset, **parts).train()


def take_steps(model: Any, batches: Iterator[dict[str, Any]]) -> None:
    """A bare loop, with the same clipping and optimizer as the engine's."""
    trained = [x for x in model.train().parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-7)
    while True:
        for batch in itertools.islice(batches, next_turn()):
            (loss := model(**batch, use_cache=False).loss).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # On a GPU, this waits for the steps.


def steps_on_images(adapter: str, records: list[dict[str, str]]) -> None:
    processor = transformers.AutoProcessor.from_pretrained(adapter)
    name = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    base = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

    def batch_of(record: dict[str, str]) -> dict[str, Any]:
        asked, answered = ({"type": "text", "text": record[x]} for x in ("prompt", "completion"))
        messages = [
            {"role": "user", "content": [{"type": "image", "path": record["image"]}, asked]},
            {"role": "assistant", "content": [answered]},
        ]
        batch = processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt"
        )
        ids = batch["input_ids"]
        return {**batch, "labels": ids.masked_fill(ids == processor.image_token_id, -100)}

    take_steps(
        peft.PeftModel.from_pretrained(base, adapter, is_trainable=True), map(batch_of, records)
    )


def model_for(data: dict[str, Any]) -> Any:
    """Returns a model by its name, or one with random weights for a folder with only a config."""
    if "config" not in data:
        name = data.get("model", MODEL)
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = transformers.AutoConfig.from_pretrained(data["config"])
    with torch.device(data["device"]):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if data.get("remat"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.eval()


def main(task: str, data: Any) -> None:
    if task == "images":
        steps_on_images(**data)
    model = model_for(data if isinstance(data, dict) else {})
    if task in ("SFT", "DPO", "GRPO"):
        with tempfile.TemporaryDirectory() as folder:
            train(task, data, model, folder)
    if task == "step":
        lora = peft.LoraConfig(r=data.get("rank", 8), target_modules=data["targets"])
        tokens = torch.tensor(data["tokens"], device=model.device)
        take_steps(
            peft.get_peft_model(model, lora),
            itertools.repeat({"input_ids": tokens, "labels": tokens}),
        )
    operands = [torch.ones(shape) for shape in data] if task == "products" else []
    while True:
        for _ in range(next_turn()):
            if operands:
                torch.matmul(*operands)
            else:
                prompt = torch.tensor([data["prompt"]], device=model.device)
                model.generate(prompt, do_sample=True, **data["settings"]).tolist()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.stdin.readline()))
