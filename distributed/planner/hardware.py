"""The nodes that a plan is for."""

from dataclasses import dataclass

from llm_foundry.distributed.modeling.gpu_specs import GPU_SPECS, GpuSpec, find_gpu_spec
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.scheduler.resources import PartitionLimits, read_profile_limits
from llm_foundry.shared.utils.errors import UserError, suggest

_MAX_GPUS_PER_NODE = 16


@dataclass(frozen=True)
class Hardware:
    """A partition's GPUs and the speeds of their links."""

    card: GpuSpec
    per_node: int
    node_gbits: int
    network_gbits: int
    max_nodes: int | None = None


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
