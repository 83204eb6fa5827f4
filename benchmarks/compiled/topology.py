"""Devices that are not here, and can be compiled for. The Makefile sets them up."""

import socket
from pathlib import Path
from typing import Any

from jax.experimental import topologies


def devices_of(name: str, gpu_config: Path | None = None, cards: int = 4) -> list[Any]:
    """Returns the devices of a TPU slice such as "v5e:2x2", or GPUs that `gpu_config` describes."""
    if any(interface.startswith(("e", "w")) for _, interface in socket.if_nameindex()):
        raise SystemExit(
            "The plugins look for a cloud's metadata server. Run this under unshare -rn."
        )
    if gpu_config is None:
        return list(topologies.get_topology_desc(name, "tpu").devices)
    described = {"target_config": gpu_config.read_text(), "topology": f"1x1x{cards}"}
    return list(topologies.get_topology_desc("", "cuda", **described).devices)
