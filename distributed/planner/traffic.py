"""The collectives of one step on one rank.

With A passes and T tokens on each rank, and S shards in a replica, the bytes of whole tensors are:

    all-gather            2 a parameter, or 4 A with reshard_after_forward    hidden by one forward pass, or each
    reduce-scatter        4 a trained parameter, or 4 A with sync_each_batch  by the last backward pass, or each
    replicas' all-reduce  4 / S a trained parameter                           by the last backward pass
    experts               8 T x ranks that hold a token's experts x width, a layer
    context               8 T x (query and key heads) x head size, a layer
    Muon                  4 / ranks a parameter, and 2 / S among replicas

Nothing hides the last three, nor the first gather and the last reduction of the embedding, the output layer and one
layer. Experts that X ranks share out are sharded over S / X. Groups that span nodes share the network, and take 5 µs a
rank for each of FSDP's calls.
"""

import math
from dataclasses import dataclass
from typing import Literal

from llm_foundry.distributed.parallel.expert_parallel import estimate_ranks_per_token
from llm_foundry.distributed.planner.workload import Workload

Passes = Literal["first forward", "forward", "backward", "last backward"]
HOP_SECONDS = 5e-6  # assumed, for each rank of a ring that spans nodes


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
    during: Passes | None = None
    """The passes whose computing can hide it."""
    exposed: float = 0
    """Its bytes that nothing hides even so: those before the step's first layer, or after its last gradient."""
    calls: int = 0
    """Of FSDP's rings, whose latency grows with the ranks."""

    def seconds(self, per_node: int, node_speed: float, network_speed: float) -> float:
        """Return its time. The speeds are bytes per second of one GPU within its node, and of a node's network."""
        sent = self.bytes * (self.ranks - 1) / self.ranks * (2 if self.kind == "all_reduce" else 1)
        here = max(1, min(self.ranks, per_node // self.stride))  # the group's ranks on one node
        if here == self.ranks:
            return sent / node_speed
        # All of a node's groups share its network. A ring leaves the node once; an all-to-all from every rank.
        is_all_to_all = self.kind == "all_to_all"
        leaving = self.bytes * (1 - here / self.ranks) * per_node if is_all_to_all else sent * per_node / here
        latency = self.calls * (self.ranks - 1) * HOP_SECONDS
        return latency + max(leaving / network_speed, sent / node_speed if here > 1 else 0)


def list_collectives(work: Workload) -> list[Collective]:
    """List a step's collectives, without padding and the few bytes of norms and counts."""
    sizes, value, layers = work.sizes, work.value_bytes, max(len(work.sizes.dense), 1)
    replicas, shards, degree = work.parallel.get_mesh_shape(work.ranks)
    # Experts travel with their layer, unless they are spread over ranks.
    apart, trained_apart = (sum(sizes.experts), sizes.trained_experts) if degree > 1 else (0, 0)
    in_layers, trained_in_layers = sizes.total - sizes.rest, sizes.trained - sizes.trained_rest
    last_gradients = sizes.trained_rest + trained_in_layers / layers
    found = [
        *_list_fsdp_collectives(work, shards, 1, in_layers - apart, trained_in_layers - trained_apart),
        *_list_fsdp_collectives(work, shards // degree, degree, apart / degree, trained_apart / degree),
        Collective("all_gather", shards, 1, value * sizes.rest, calls=1),
        _make_reduce_scatter(work, shards, 1, sizes.trained_rest, units=1),
        Collective(
            "all_reduce", replicas, shards, 4 * sizes.trained / shards, "last backward", 4 * last_gradients / shards
        ),
    ]
    if work.training.optim == "muon":  # each matrix goes to one rank and back, so the busiest has the largest at least
        own = value * max(sizes.for_muon / work.ranks, sizes.largest / degree)
        found += [Collective("all_to_all", shards, 1, 2 * own), Collective("all_to_all", replicas, shards, own)]
        found += [Collective("all_gather", replicas, shards, value * sizes.for_muon / shards)]
    # A token goes through each layer forward and backward, and again to be recomputed or counted.
    visits = work.rank_tokens * (2 + work.recomputed / layers + work.counting_passes / work.accumulation)
    copies = estimate_ranks_per_token(sizes.experts_per_layer, sizes.experts_per_token, degree)
    routed = sum(map(bool, sizes.experts)) * copies * 2 * sizes.width
    (heads, key_heads, head_size), context = sizes.heads, work.parallel.context
    attended = sizes.attention_layers * 2 * (heads + math.lcm(key_heads, context)) * head_size
    found += [Collective("all_to_all", degree, 1, value * visits * routed)]
    found += [Collective("all_to_all", context, 1, value * visits * attended)]
    return [flow for flow in found if flow.ranks > 1 and flow.bytes]


def _list_fsdp_collectives(work: Workload, ranks: int, stride: int, weights: float, trained: float) -> list[Collective]:
    """List the gathers and reductions of so many parameters, which are spread evenly over the layers."""
    size, layers = work.value_bytes * weights, max(len(work.sizes.dense), 1)
    reduce = _make_reduce_scatter(work, ranks, stride, trained, layers)
    if not work.parallel.reshard_after_forward:
        return [Collective("all_gather", ranks, stride, size, "first forward", size / layers, layers), reduce]
    reached = min(layers - work.sizes.frozen_layers + work.parallel.prefetch_layers, layers)
    forward, backward = work.accumulation + work.counting_passes, work.accumulation
    return [
        Collective("all_gather", ranks, stride, size * forward, "forward", size / layers, layers * forward),
        Collective("all_gather", ranks, stride, size * backward * reached / layers, "backward", 0, reached * backward),
        reduce,
    ]


def _make_reduce_scatter(work: Workload, ranks: int, stride: int, trained: float, units: int) -> Collective:
    each = work.parallel.sync_each_batch
    size, times = 4 * trained, work.accumulation if each else 1
    during: Passes = "backward" if each else "last backward"
    return Collective("reduce_scatter", ranks, stride, size * times, during, size / units, units * times)
