"""A model's shapes from its config alone, to find out what fits before anything is downloaded."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from maxengine.pretrained.model import quantized
from maxengine.pretrained.model.adapter import Adapter
from maxengine.pretrained.model.config import Config
from maxengine.pretrained.model.decoder import Decoder
from maxengine.pretrained.model.lora import LoRA, add_adapters, freeze_base
from maxengine.pretrained.model.parts import Tensor
from maxengine.pretrained.model.weights import spec_of


def planned(
    config: Config,
    dtype: Any,
    quantize: str | None,
    adapters: LoRA | Adapter | None,
    mesh: Mesh | None,
) -> Decoder:
    """Returns the model that `load` would, with no values. Call it under `nnx.eval_shape`."""
    specs: dict[int, jax.P] = {}

    def read(tensor: Tensor) -> Any:
        layers, shape = tensor.stack, tensor.shape
        usual = "nf4" if config.is_in_nf4 and len(shape) == 2 else None  # Not the experts.
        kind = quantize or usual if tensor.storage == "quantizable" else None
        if kind:
            codes, scales = quantized.packed_shapes(kind, shape)
            arrays = [_unread((*layers, *codes), jnp.uint8), _unread((*layers, *scales), "float32")]
            shape = quantized.split_as(kind, shape)
        else:
            arrays = [
                _unread((*layers, *shape), "float32" if tensor.storage == "float32" else dtype)
            ]
        if mesh is not None:
            for x in arrays:
                specs[id(x)] = spec_of(tensor, min(x.shape[len(layers) :], shape), mesh)
        return quantized.QuantizedWeight(kind, jnp.dtype(dtype), *arrays) if kind else arrays[0]

    model = Decoder(config, read)
    for _, node in nnx.iter_graph(model):  # An abstract array cannot say how it is split.
        if isinstance(node, nnx.Variable) and mesh is not None:
            node.set_metadata(out_sharding=tuple(specs[id(node.get_raw_value())]), mesh=mesh)
    if adapters is not None:
        if isinstance(adapters, LoRA):
            add_adapters(model, adapters, lambda x: _unread(x.shape, "float32"))
        else:
            adapters.attach_to(model, lambda x: _unread(x.shape, "float32"))
        freeze_base(model)
    model.mesh = mesh
    return model


def planned_bytes(config: Config, dtype: Any, quantize: str | None) -> int:
    model = nnx.eval_shape(lambda: planned(config, dtype, quantize, None, None))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(nnx.state(model)))


def _unread(shape: tuple[int, ...], dtype: Any) -> Array:
    """Under jit this raises when it runs, where zeros would pass for the weights."""
    return jax.pure_callback(_refuse, jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)))


def _refuse() -> NoReturn:
    raise RuntimeError(
        "load reads no weights under jit. Call it outside, with mesh= to shard them."
    )
