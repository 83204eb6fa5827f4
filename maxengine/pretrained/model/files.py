"""Finds a model's folder and reads its tensors. No code is run or unpickled from there."""

import functools
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from maxengine.pretrained.model import packed

_DTYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = ["model*.safetensors", "adapter_model.safetensors"]
# A model with parts for images or sound keeps its language model under one of a few paths.
_NESTED_HEAD = re.compile(r"(?<![^.])language_model\.(?=lm_head\.)")
_NESTED_MODEL = re.compile(
    r"^(base_model\.model\.)?(?:model\.)?(?:language|text)_model\.(?:model\.)?"
)
# Frequencies that older files hold, and the scales with which a server would round activations.
_NOT_NEEDED = "rotary_emb.inv_freq", "activation_scale"
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path.parent} has no {path.name}. Pass a folder that transformers or PEFT saved."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}). Download or save it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no JSON object. Download or save it again.")
    return content


def check_dtype(dtype: Any) -> None:
    if dtype is not None and jnp.dtype(dtype) not in _DTYPES.values():
        raise ValueError(f"dtype={dtype!r} is not implemented. Pass bfloat16, float16 or float32.")


def plain_name(name: str) -> str:
    """Returns the name that a tensor would have in a folder with only the language model."""
    return _NESTED_MODEL.sub(r"\1model.", _NESTED_HEAD.sub("", name))


def pieces_of(name: str, experts: int) -> list[list[str]]:
    """Returns the tensors of each expert, in a folder that does not stack them as `name`."""
    path, _, matrix = name.rpartition(".")
    kinds = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else [matrix]
    return [[f"{path}.{expert}.{kind}.weight" for kind in kinds] for expert in range(experts)]


def find(
    name_or_folder: str | os.PathLike[str], patterns: list[str], revision: str | None = None
) -> Path:
    """Returns a folder as it is, or downloads these files of the model of that name."""
    from huggingface_hub import errors, snapshot_download, utils

    class NoBar(utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    folder = Path(name_or_folder).expanduser()
    if folder.is_dir():
        return folder.resolve()
    name = os.fspath(name_or_folder)
    if not isinstance(name_or_folder, str) or folder.exists():
        raise FileNotFoundError(f"{name} is not a folder. Pass the one that holds config.json.")
    try:
        bar = NoBar if patterns == SMALL_FILES else None
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=bar)
        )
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(
            f"{name} has no revision {revision!r}. Pass one of its branches, tags or commits."
        ) from error
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, and then run "
            "`hf auth login` or set HF_TOKEN."
        ) from error
    except (
        errors.HFValidationError,
        errors.HfHubHTTPError,
        errors.LocalEntryNotFoundError,
    ) as error:
        # Offline, a cached copy may lack files. If one of them is needed, its reader says so.
        if snapshot := getattr(error, "snapshot_path", None):
            return Path(snapshot)
        causes = (getattr(x, "response", None) for x in (error, error.__cause__))
        if any(getattr(response, "status_code", None) == 403 for response in causes):
            raise PermissionError(
                f"The Hub forbids your token to read {name} (403). If the token is fine-grained, "
                "let it read that repository, or all gated ones that you can access."
            ) from error
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model that could be downloaded. Check its spelling "
            "and the network. For a private or gated one, run `hf auth login`."
        ) from error


@functools.lru_cache(4)
def _offsets_in(path: Path, version: int) -> dict[str, int]:
    """Returns where each tensor starts. safetensors itself gives NumPy no 8-bit floats."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + x["data_offsets"][0] for name, x in header.items()}


class TensorFiles:
    """The tensors in one safetensors file, or in the shards that an index names.

    Each is known by its `plain_name`.

    Args:
      packing: The folder's `quantization_config`, if any.

    Attributes:
      packed: The matrices that are stored quantised. Each reads as one tensor, unpacked.
      metadata: That of the files.
      stored_names: The name that each tensor has in them.
    """

    def __init__(self, folder: Path, stem: str, packing: Any = None) -> None:
        self.folder, self.metadata = folder, dict[str, str]()
        self._files: dict[str, Path] = {}
        self.stored_names: dict[str, str] = {}
        self._ignored: list[str] = []
        self._forms: dict[str, tuple[tuple[int, ...], str]] = {}
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if single.is_file():  # It comes first, as for transformers.
            self._add(single)
        elif index.is_file():
            self._add_shards(index)
        else:
            raise FileNotFoundError(
                f"{folder} has no {single.name}. Pickled weights, such as pytorch_model.bin, are "
                "not read: save them as safetensors."
            )
        stored = packed.Stored(self._stored_shape, self._read_stored)
        self.packed = {x.name: x for x in packed.matrices_in(self._files, stored, packing)}
        parts = {part for x in self.packed.values() for part in x.parts}
        self._names = dict.fromkeys([*(x for x in self._files if x not in parts), *self.packed])
        for name, matrix in self.packed.items():
            first = matrix.parts[0]
            self.stored_names[name] = self.stored_name(first).removesuffix(first[len(name) :])
        self._unread = {name for name in self._names if not name.endswith(_NOT_NEEDED)}

    def _add_shards(self, index: Path) -> None:
        if not isinstance(places := read_json(index).get("weight_map"), dict):
            raise ValueError(
                f'{index} has no "weight_map" that gives the file of each tensor, as a JSON '
                "object. Download or save the model again."
            )
        for shard in dict.fromkeys(map(str, places.values())):
            if os.path.basename(shard) != shard or not shard.endswith(".safetensors"):
                raise ValueError(
                    f"{index} names the shard {shard!r}, which is not a safetensors file in its "
                    "own folder. Download the model again."
                )
            self._add(self.folder / shard, places)

    def _add(self, path: Path, places: dict[str, str] | None = None) -> None:
        try:
            with safe_open(path, "numpy") as file:
                self.metadata |= file.metadata() or {}
                names = file.keys()
                for name in names:
                    if places is None or places.get(name, path.name) == path.name:
                        part, plain = file.get_slice(name), plain_name(name)
                        self._files[plain], self.stored_names[plain] = path, name
                        self._forms[plain] = tuple(part.get_shape()), part.get_dtype()
        except (SafetensorError, FileNotFoundError) as error:
            raise ValueError(f"{path} cannot be read ({error}). Download it again.") from error

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def stored_name(self, name: str) -> str:
        return self.stored_names.get(name, name)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.packed[name].shape if name in self.packed else self._stored_shape(name)

    def _stored_shape(self, name: str) -> tuple[int, ...]:
        if name not in self._forms:
            raise ValueError(f"{self.folder} lacks the tensor {name}, which its config implies.")
        return self._forms[name][0]

    def dtype(self, name: str) -> Any:
        if name in self.packed:
            return self.packed[name].dtype
        self.shape(name)
        found = self._forms[name][1]
        if found not in _DTYPES:
            raise ValueError(
                f"{name} is stored as {found} in {self.folder}, quantised in a way that is not "
                "implemented. Use the model's bfloat16 release."
            )
        return _DTYPES[found]

    def claim(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises unless this tensor is there, with this shape, and notes that it is used."""
        self.dtype(name)
        if self.shape(name) != shape:
            raise ValueError(
                f"{name} has shape {self.shape(name)} in {self.folder}, and its config implies "
                f"{shape}. Use the config that belongs to these weights."
            )
        self._unread.discard(name)

    def ignore(self, names: list[str]) -> None:
        for name in names:
            del self._names[name]
            self._ignored.append(name)
            self._unread.discard(name)

    def read_ignored(self) -> dict[str, np.ndarray]:
        """Returns the tensors that were given to `ignore`, by their names in the files."""
        arrays = self.read_all(self._ignored)
        return dict(zip(map(self.stored_name, self._ignored), arrays, strict=True))

    def refuse_leftovers(self) -> None:
        if self._unread:
            raise ValueError(
                f"{self.folder} has the tensor {min(self._unread)} ({len(self._unread)} in all), "
                "which the model would leave out. Whatever it belongs to is not implemented."
            )

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self.read_all([name], index)[0]

    def read_all(self, names: list[str], index: tuple[slice, ...] = ()) -> list[np.ndarray]:
        arrays = []
        for path, neighbours in itertools.groupby(names, self._file_if_plain):
            if path is None:
                arrays += [self.packed[name].unpacked()[index] for name in neighbours]
                continue
            # Opened anew each time, or the pages that have been read would count as this process's.
            with safe_open(path, "numpy") as file:
                for name in map(self.stored_name, neighbours):
                    arrays.append(file.get_slice(name)[index] if index else file.get_tensor(name))
        return arrays

    def _file_if_plain(self, name: str) -> Path | None:
        return None if name in self.packed else self._files[name]

    def _read_stored(self, name: str) -> np.ndarray:
        shape, path = self._stored_shape(name), self._files[name]
        if self._forms[name][1] != "F8_E4M3":
            with safe_open(path, "numpy") as file:
                return file.get_tensor(self.stored_name(name))
        start = _offsets_in(path, path.stat().st_mtime_ns)[self.stored_name(name)]
        codes = np.fromfile(path, np.uint8, math.prod(shape), offset=start)
        return codes.view(jnp.float8_e4m3fn).reshape(shape)

    def are_equal(self, first: str, second: str) -> bool:
        if self.shape(first) != self.shape(second):
            return False
        return all(map(np.array_equal, self.blocks(first), self.blocks(second)))

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        rows = self.shape(name)[0]
        for start in range(0, rows, 8192):
            yield self.read(name, (slice(start, min(start + 8192, rows)),))

    def read_rows(self, name: str, rows: list[int]) -> np.ndarray:
        with safe_open(self._files[name], "numpy") as file:
            tensor = file.get_slice(self.stored_name(name))
            return np.concatenate([tensor[row : row + 1] for row in rows])

    def identity(self, tables: list[str]) -> dict[str, str]:
        """Returns checksums that any tuning changes: of the layers' first rows, and of `tables`."""
        layers = checksum_of_tables = 0
        for name in sorted(name for name in self if "_proj" in name or "norm" in name):
            if _LATER_EXPERT.search(name):  # There are tens of thousands.
                continue
            if name in self.packed:  # Unpacking them all would take as long as loading does.
                layers = zlib.crc32(self._read_stored(self.packed[name].parts[1]).tobytes(), layers)
                continue
            sizes = self.shape(name)[:-1] or self.shape(name)
            rows = self.read(name, tuple(slice(0, min(8, size)) for size in sizes))
            layers = zlib.crc32(rows.astype(np.float32).tobytes(), layers)
        for block in (block for name in tables for block in self.blocks(name)):
            checksum_of_tables = zlib.crc32(block.astype(np.float32).tobytes(), checksum_of_tables)
        return {"base": f"{layers:08x}", "base_tables": f"{checksum_of_tables:08x}"}
