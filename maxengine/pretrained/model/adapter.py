"""Reads an adapter that PEFT or `export` wrote."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from maxengine._numerics.checks import whole_number
from maxengine._sharding.placing import place as place_like
from maxengine._sharding.processes import warn
from maxengine._state.graph import under_transform
from maxengine.pretrained.model.decoder import Decoder, Named
from maxengine.pretrained.model.experts import ExpertMatrices
from maxengine.pretrained.model.files import TensorFiles, read_json
from maxengine.pretrained.model.lora import attach
from maxengine.pretrained.model.peft_names import (
    is_among,
    joined_experts,
    split_experts,
    with_peft_names,
)
from maxengine.pretrained.model.quantized import Kind

PREFIX = "base_model.model."  # Of every tensor in an adapter's file.
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # In spite of its name, it holds the new rows.
# The keys of adapter_config.json that are read, or that change nothing. Any other must be unset.
_UNDERSTOOD = {
    *("peft_type", "task_type", "peft_version", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "r", "lora_alpha", "use_rslora", "lora_dropout", "bias"),
    *("target_modules", "exclude_modules", "modules_to_save", "init_lora_weights"),
    *("megatron_core", "qalora_group_size", "runtime_config", "trainable_token_indices"),
    "target_parameters",
}


class Adapter:
    """A PEFT adapter on disk, whose settings have been checked.

    Attributes:
      base, revision: The model that it names as its base.
      saved_tables: Those of the embedding and the head that it has trained entirely.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.settings = folder, read_json(folder / "adapter_config.json")
        for name, value in self.settings.items():
            if not _is_implemented(name, value):
                raise ValueError(
                    f"The adapter in {folder} has {name}={value!r}, which is not implemented. "
                    "Merge it into its base with PEFT, and load the result."
                )
        if dropout := self.settings.get("lora_dropout"):
            warn(f"The adapter's lora_dropout={dropout} is not applied in training.")
        self.files = TensorFiles(folder, "adapter_model")
        self.base: str = self.settings.get("base_model_name_or_path") or ""
        self.revision: str | None = self.settings.get("revision")
        saved = self.settings.get("modules_to_save") or ()
        self.saved_tables = [x for x in (EMBEDDING, HEAD) if x.endswith(tuple(saved))]

    def check_base(self, name: str, identity: dict[str, str]) -> None:
        """Raises if it was made for other weights. Of PEFT's own, only the name is known."""
        if recorded := self.files.metadata.keys() & identity.keys():
            is_other = any(self.files.metadata[key] != identity[key] for key in recorded)
            remedy = f"Call load({str(self.folder)!r}), which finds its base."
        else:
            are_names = all(re.fullmatch(r"\w[\w.-]*/[\w.-]+", x) for x in (self.base, name))
            is_other = are_names and Path(self.base).name.lower() != Path(name).name.lower()
            remedy = "If they are the same, correct base_model_name_or_path in its config."
        if is_other:
            raise ValueError(
                f"The adapter in {self.folder} was trained on {self.base}, and {name} holds other "
                f"weights. {remedy}"
            )

    def quantize_for(self, asked: Kind | None) -> Kind | None:
        """Returns how its base is to be quantised, given what `load` was asked for."""
        trained: Any = self.files.metadata.get("quantize")
        if trained and asked and trained != asked:
            raise ValueError(
                f"The adapter in {self.folder} was trained on a base with quantize={trained!r}, "
                f"and {asked!r} gives other weights. Leave quantize= out."
            )
        return trained or asked

    def _copy_of(self, table: str) -> str | None:
        """Returns the name under which it holds all of a table. PEFT may save a frozen one too."""
        forms = "weight", "base_layer.weight", "token_adapter.base_layer.weight"
        names = (f"{PREFIX}{table}.{form}" for form in forms)
        return next((name for name in names if name in self.files), None)

    def _indices(self, table: str) -> list[int]:
        given = self.settings.get("trainable_token_indices") or {}
        given = given if isinstance(given, dict) else {EMBEDDING: given}
        return next((ids for name, ids in given.items() if table.endswith(name)), [])

    @property
    def vocabulary_size(self) -> int:
        """How many rows it needs in the embedding and the head, as far as it says."""
        copies = filter(None, map(self._copy_of, (EMBEDDING, HEAD)))
        indices = [*self._indices(EMBEDDING), *self._indices(HEAD)]
        return max([*(self.files.shape(name)[0] for name in copies), max(indices, default=-1) + 1])

    def attach_to(self, model: Decoder, place: Callable[[np.ndarray], Array]) -> None:
        """Gives the model the low-rank adapters, and the tables that were trained entirely."""
        files, rank = self.files, whole_number("r", self.settings.get("r"))
        divisor = math.sqrt(rank) if self.settings.get("use_rslora") else rank

        def read(layer: Named, matrix: str, shape: tuple[int, ...]) -> Array:
            is_of_experts, arrays = isinstance(layer.node, ExpertMatrices), []
            for name in layer.names:
                name = f"{PREFIX}{name}.{matrix}.weight"
                if is_of_experts:
                    files.claim(name, joined_experts(matrix, np.empty(shape[-3:], bool)).shape)
                    arrays.append(split_experts(matrix, files.read(name), rank))
                else:
                    files.claim(name, shape[-2:])
                    arrays.append(files.read(name))
            return place(np.reshape(arrays, shape))

        def trained(table: str, old: nnx.Param) -> nnx.Param:
            if table not in self.saved_tables:
                return old
            files.claim(name := f"{PREFIX}{table}.weight", old.shape)
            values: Any = np.float32(files.read(name))
            is_planned = under_transform()  # Then an array does not say how it is split.
            return nnx.LoRAParam(
                place(values) if is_planned else place_like(values, old[...].sharding)
            )

        wrapped = self.settings.get("target_parameters") or ()
        for layer in with_peft_names(model, lambda x: is_among(x, wrapped)):
            *stack, outputs, inputs = layer.node.weight.shape
            if f"{PREFIX}{layer.names[0]}.lora_A.weight" in files:
                down = read(layer, "lora_A", (*stack, rank, inputs))
                up = read(layer, "lora_B", (*stack, outputs, rank))
                attach(layer.node, down, up, self.settings.get("lora_alpha", 8) / divisor)
        # As in PEFT, a table that is trained is no longer tied to the other.
        model.embed_tokens = trained(EMBEDDING, model.embed_tokens)
        model.lm_head.weight = trained(HEAD, model.lm_head.weight)

    def changed_rows(
        self, table: str, base: Callable[[list[int]], np.ndarray]
    ) -> dict[int, np.ndarray]:
        """Returns the rows of a frozen table that it replaces, by id. `base` reads the table's."""
        files, rows = self.files, dict[int, np.ndarray]()
        if table not in self.saved_tables and (copy := self._copy_of(table)):
            files.claim(copy, files.shape(copy))
            start = 0
            for block in files.blocks(copy):
                ids = list(range(start, start := start + len(block)))
                differ = np.flatnonzero((np.float32(block) != base(ids)).any(axis=1))
                rows |= {ids[index]: block[index].copy() for index in differ}
        if (name := f"{PREFIX}{table}.{TOKEN_ROWS}") in files:
            ids = self._indices(table) or self._indices(EMBEDDING)
            files.claim(name, (len(ids), base([0]).shape[1]))
            rows |= dict(zip(ids, files.read(name), strict=True))
        return rows


def _is_implemented(name: str, value: Any) -> bool:
    if name == "peft_type":
        return value == "LORA"
    if name == "bias":
        return value == "none"
    if name == "modules_to_save":
        return set(value or ()) <= {"score", "classifier", "embed_tokens", EMBEDDING, HEAD}
    if name == "init_lora_weights":  # The others, such as PiSSA, change the base.
        return value in (True, False, "gaussian")
    return name in _UNDERSTOOD or not value
