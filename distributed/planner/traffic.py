"""The collectives of one step on one rank: the formulas of docs/scaling.md."""

from dataclasses import dataclass

from llm_foundry.distributed.planner.workload import Workload


@dataclass(frozen=True)
class Collective:
    """One kind of collective over one process group, summed over a step."""

    kind: str
    ranks: int
    """In its group."""
    stride: int
    """Between the ranks of its group."""
    bytes: float
    """Of the whole tensors, over all its calls in the step."""

    def seconds(self, per_node: int, node_speed: float, network_speed: float) -> float:
        """Return its time. The speeds are bytes per second of one GPU within its node, and of a node's network."""
        sent = self.bytes * (self.ranks - 1) / self.ranks * (2 if self.kind == "all_reduce" else 1)
        here = max(1, min(self.ranks, per_node // self.stride))  # the group's ranks on one node
        if here == self.ranks:
            return sent / node_speed
        # All of a node's groups share its network. A ring leaves the node once; an all-to-all from every rank.
        is_all_to_all = self.kind == "all_to_all"
        leaving = self.bytes * (1 - here / self.ranks) * per_node if is_all_to_all else sent * per_node / here
        return max(leaving / network_speed, sent / node_speed if here > 1 else 0)


def list_collectives(work: Workload) -> list[Collective]:
    """List a step's collectives, without padding, Muon's sharded matrices, and the few bytes of norms and counts."""
    sizes, passes, counting, value = work.sizes, work.accumulation, work.counting_passes, work.value_bytes
    replicas, shards, degree = work.parallel.get_mesh_shape(work.ranks)
    gathers = passes * (2 if work.parallel.reshard_after_forward else 1)
    gathers += counting if work.parallel.reshard_after_forward else 0  # else the weights are still there
    dense, experts = sum(sizes.dense), sum(sizes.experts) / degree
    exchanges = 2 * (passes * (3 if work.training.gradient_checkpointing else 2) + counting)
    routed = sum(map(bool, sizes.experts)) * work.micro_tokens * sizes.experts_per_token * sizes.width
    found = [
        Collective("all_gather", shards, 1, value * (gathers * dense + passes * sizes.rest)),
        Collective("reduce_scatter", shards, 1, 4 * passes * (sizes.trained - sizes.trained_experts)),
        Collective("all_gather", shards // degree, degree, value * gathers * experts),
        Collective("reduce_scatter", shards // degree, degree, 4 * passes * sizes.trained_experts / degree),
        Collective("all_reduce", replicas, shards, 4 * sizes.trained / shards),
        Collective("broadcast", replicas, shards, 4 * sizes.for_muon / shards if work.training.optim == "muon" else 0),
        Collective("all_to_all", degree, 1, value * exchanges * routed),
    ]
    return [flow for flow in found if flow.ranks > 1 and flow.bytes]
