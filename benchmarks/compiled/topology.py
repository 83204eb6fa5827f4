"""Devices that are not here, and can be compiled for. The Makefile sets them up."""

import socket
from pathlib import Path
from typing import Any

from jax.experimental import topologies


def devices_of(name: str, gpu_config: Path | None = None) -> list[Any]:
    """Returns the devices of a TPU slice such as "v5e:2x2", or four of the GPU in `gpu_config`."""
    if any(interface.startswith(("e", "w")) for _, interface in socket.if_nameindex()):
        raise SystemExit(
            "The plugins look for a cloud's metadata server. Run this under unshare -rn."
        )
    if gpu_config is None:
        return list(topologies.get_topology_desc(name, "tpu").devices)
    config = gpu_config.read_text()
    return list(
        topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x4").devices
    )
