"""The nodes that a plan is for."""

import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from llm_foundry.distributed.modeling.gpu_specs import GPU_SPECS, GpuSpec, find_gpu_spec
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.scheduler.resources import PartitionLimits, read_profile_limits
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import UserError, suggest

_MAX_GPUS_PER_NODE = 16
_UNKNOWN_CARD = GpuSpec("", 150, 0, 200)  # a workstation's, on PCIe
_UNKNOWN_NETWORK_GBITS = 100
RDMA_DEVICES = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Hardware:
    """A partition's GPUs and the speeds of their links."""

    card: GpuSpec
    per_node: int
    node_gbits: int
    network_gbits: int
    max_nodes: int | None = None


def read_card(device: torch.device) -> GpuSpec | None:
    """Return a device's card with the memory that this process can have, or None for a CPU."""
    if device.type != "cuda":
        return None
    name, (free, total) = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)
    # What is free counts only if others hold much of the card. So a restart on an idle one takes the same layout.
    usable = min(total, (free + torch.cuda.memory_reserved(device)) / 0.9)
    return replace(find_gpu_spec(name) or replace(_UNKNOWN_CARD, name=name), gibibytes=int(usable / 2**30))


def read_network_gbits() -> int:
    """Return the speed of this node's fastest active RDMA ports together. Slower ones are for storage or admin."""
    rates = []
    for port in RDMA_DEVICES.glob("*/ports/*"):
        with suppress(OSError, ValueError):  # a port without a cable may have no rate
            if (port / "state").read_text().split()[-1:] == ["ACTIVE"]:
                rates.append(float((port / "rate").read_text().partition(" ")[0]))  # as in "200 Gb/sec (4X HDR)"
    return round(sum(rate for rate in rates if rate == max(rates))) or _UNKNOWN_NETWORK_GBITS


def detect_hardware(world: World, network_gbits: int | None = None) -> Hardware | None:
    """Return the smallest card and slowest network of all ranks, or None on CPUs. Every rank must call this."""
    own = socket.gethostname(), read_card(world.device), network_gbits or read_network_gbits()
    hosts, cards, networks = zip(*world.all_gather(own, long_timeout=True), strict=True)
    if None in cards:
        return None
    card = min(cards, key=lambda card: card.gibibytes)
    return Hardware(card, hosts.count(hosts[0]), card.link_gbits, min(networks))


def find_hardware(
    cluster: str | None,
    partition: str | None,
    card_name: str | None,
    per_node: int | None,
    node_gbits: int | None,
    network_gbits: int,
) -> Hardware:
    site = ClusterProfile.load(cluster)
    known = site.table("partition")
    if partition and known and partition not in known:
        raise UserError(f"{site['name']} has no partition '{partition}'. {suggest(partition, known)}")
    partition = partition or next(iter(site["gpu_partitions"].split()), "")
    limits = read_profile_limits(site, partition) if partition in known else PartitionLimits("")
    if limits.most.get("gpus") == 0:
        raise UserError(f"The partition {partition} has no GPUs.")
    names = [card_name] if card_name else [limits.gpu_type or "", partition, site["card"]]
    if not (card := next(filter(None, map(find_gpu_spec, names)), None)):
        problem = f"'{card_name}' is no card that we know" if card_name else "The cluster's profile names no card"
        raise UserError(f"{problem}. Give --card one of: {', '.join(card.name for card in GPU_SPECS)}.")
    if per_node and per_node > (most := limits.most.get("gpus", _MAX_GPUS_PER_NODE)):
        raise UserError(f"--gpus counts those of one node, which has at most {most}. For more, give --nodes.")
    per_node = per_node or limits.most.get("gpus", 4)
    return Hardware(card, per_node, node_gbits or card.link_gbits, network_gbits, limits.most.get("nodes"))
