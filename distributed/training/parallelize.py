"""Parallelism: one process, DDP, FSDP2, HSDP and expert parallelism behind one interface.

Every layout is a grid of replicas and shards: DDP has one shard, and FSDP one replica. Each rank trains on
its own rows in all of them. With expert parallelism, neighbouring ranks hold different experts, and FSDP shards
each expert over the remaining ranks of a replica.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.families import find_expert_layers
from llm_foundry.distributed.modeling.objective import Objective
from llm_foundry.distributed.parallel.balancing import deal
from llm_foundry.distributed.parallel.expert_parallel import ExpertDispatcher
from llm_foundry.distributed.parallel.shards import is_expert_stack, to_local
from llm_foundry.distributed.training_config import ParallelConfig
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

# A later phase takes an earlier one's meshes again. NCCL keeps each group's buffers on the card until the job ends.
_MESHES: WeakKeyDictionary[World, dict[tuple[Any, ...], DeviceMesh]] = WeakKeyDictionary()


class ParallelLayout:
    """The device meshes of a run, and how a model and its gradients are spread over them."""

    def __init__(self, parallel: ParallelConfig, world: World, timeout_seconds: int = 300) -> None:
        parallel = parallel.with_defaults()
        self.world, self._parallel, self._timeout = world, parallel, timedelta(seconds=timeout_seconds)
        self.replicas, self.shards, self.expert_degree = parallel.get_mesh_shape(world.size)
        self.sharded = parallel.strategy == "fsdp" and world.size > 1
        self.mesh = self._mesh(replicate=self.replicas, shard=self.shards) if world.size > 1 else None
        self.expert_mesh, self.dispatcher = self.mesh, None
        if self.expert_degree > 1:  # innermost, so that the all-to-all stays among neighbours
            rest = self.shards // self.expert_degree
            self.expert_mesh = self._mesh(replicate=self.replicas, shard=rest, expert=self.expert_degree)
            self.dispatcher = ExpertDispatcher(self.expert_mesh.get_group("expert"))
        self.context_group = None
        if parallel.context > 1:
            rows = world.size // parallel.context
            self.context_group = self._mesh(rows=rows, context=parallel.context).get_group("context")
        self.offloaded = self.sharded and parallel.cpu_offload
        if parallel.cpu_offload and not self.sharded:
            log.warning("parallel.cpu_offload needs two ranks or more, and has no effect on one.")

    def _mesh(self, **sizes: int) -> DeviceMesh:
        meshes, key = _MESHES.setdefault(self.world, {}), tuple(sizes.items())
        if key not in meshes:
            meshes[key] = init_device_mesh(self.world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in meshes[key].get_all_groups():  # a mesh ignores the default group's timeout
            group.set_timeout(self._timeout)
        return meshes[key]

    def __str__(self) -> str:
        kind = f" as {self.replicas} replica(s) of {self.shards} shard(s)" if self.mesh else ""
        experts = f", with the experts over {self.expert_degree} ranks" if self.dispatcher else ""
        rows = f", with each row over {self._parallel.context} ranks" if self.context_group else ""
        return f"{self.world.size} x {self.world.device.type}{kind}{experts}{rows}"

    def shard(self, objective: Objective) -> None:
        """Shard a model that is still on the meta device."""
        if not (self.sharded and self.mesh and self.expert_mesh):
            return
        model, on_gpu = objective.model, self.world.device.type == "cuda"
        check_expert_degree(model, self.shards, self.expert_degree)
        compute_dtype = torch.bfloat16 if objective.bf16 else None
        precision = MixedPrecisionPolicy(compute_dtype, torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=on_gpu) if self.offloaded else OffloadPolicy()
        short = {weight for _, experts in find_expert_layers(model) for weight in experts.parameters()}
        short |= {weight for name, weight in model.named_parameters() if name.endswith(".lora_A")}

        def place(weight: nn.Parameter) -> Shard:
            # Whole experts where they divide. Fewer experts or LoRA rows than shards would be padded to one each.
            cut = weight in short and len(weight) % self.shards and weight.shape[1] % self.shards == 0
            return Shard(1 if cut or isinstance(weight, DTensor) else 0)

        def unit(module: nn.Module, mesh: DeviceMesh, reshard: bool = True) -> Any:
            return fully_shard(
                module,
                mesh=mesh["replicate", "shard"] if self.replicas > 1 else mesh["shard"],
                reshard_after_forward=reshard and bool(self._parallel.reshard_after_forward),
                shard_placement_fn=place,
                mp_policy=precision,
                offload_policy=offload,
            )

        layers = []  # of each, the unit of its own and that of its experts
        for block in get_blocks(model):
            inside = set(block.modules()) if self.dispatcher else set()
            held = [experts for _, experts in find_expert_layers(model) if experts in inside]
            own = [_distribute_experts(experts, self.expert_mesh["expert"]) for experts in held]
            apart = [unit(experts, self.expert_mesh) for experts in own]
            layers.append([unit(block, self.mesh), *apart])
        # The rest, with the embedding and the output layer, which may be tied and which the fused loss reads.
        unit(objective, self.mesh, reshard=False)
        ahead = self._parallel.prefetch_layers
        for index, (block, *apart) in enumerate(layers if ahead else ()):
            later, earlier = layers[index + 1 : index + 1 + ahead], layers[max(index - ahead, 0) : index][::-1]
            block.set_modules_to_forward_prefetch([*apart, *chain(*later)])
            block.set_modules_to_backward_prefetch([*apart, *chain(*earlier)])

    def get_shard_group_and_dim(self, weight: Tensor) -> tuple[Any, int]:
        """Return the group over which each of a weight's matrices is cut, or None, and the dimension."""
        mesh = self.expert_mesh if is_expert_stack(weight) else self.mesh
        if not (isinstance(weight, DTensor) and mesh):
            return None, 0
        if not is_expert_stack(weight):
            return mesh.get_group("shard"), 0
        return (mesh.get_group("shard"), 1) if Shard(1) in weight.placements else (None, 0)

    def finish_gradients(self, weights: Sequence[Tensor]) -> Tensor:
        """Make all gradients means over the ranks, and return their norm, which is the same on each."""
        grads = [to_local(weight.grad) for weight in weights if weight.grad is not None]
        stacks = [weight.grad for weight in weights if is_expert_stack(weight) and weight.grad is not None]
        if self.dispatcher and stacks:  # an expert sums over the tokens of several ranks before FSDP averages
            torch._foreach_div_([to_local(grad) for grad in stacks], self.expert_degree)
        squares = torch.stack(torch._foreach_norm(grads)).square().sum().to(self.world.device)
        if self.sharded and self.mesh:
            torch.distributed.all_reduce(squares, group=self.mesh.get_group("shard"))
        return squares.sqrt().to(grads[0].device)

    def clear_gradients(self, weights: Sequence[Tensor]) -> None:
        if self.sharded or self.world.size == 1:
            for weight in weights:
                weight.grad = None
        else:  # they lie in DDP's buckets, and new ones would take the same room again
            torch._foreach_zero_([weight.grad for weight in weights if weight.grad is not None])

    def select_to_save(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return this replica's share of a checkpoint, so that the replicas do not each copy all of it to the host."""
        shares = deal(sorted(tensors), lambda name: tensors[name].numel(), self.replicas)
        return {name: tensors[name] for name in shares[self.world.rank // self.shards]}

    def wrap(self, objective: Objective, example: MicroBatch) -> nn.Module:
        """Return what the loop calls, once the model has its weights."""
        if self.sharded or self.world.size == 1:
            return objective
        wrapped = DistributedDataParallel(objective, init_sync=False, gradient_as_bucket_view=True)
        # DDP regroups its gradients after its first pass, which changes how they round. With that pass
        # done here, the first step after a restart rounds as it did in the unbroken run.
        wrapped(example).backward()
        self.clear_gradients(list(wrapped.parameters()))
        return wrapped

    def gradient_sync(self, wrapped: nn.Module, last: bool) -> AbstractContextManager[Any]:
        """Put off until the last micro-batch all traffic that the layout has the memory to put off."""
        if isinstance(wrapped, FSDPModule):
            wrapped.set_requires_gradient_sync(last or bool(self._parallel.sync_each_batch))  # whole ones are float32
            wrapped.set_requires_all_reduce(last)
            # Weights that stay from the forward pass to the backward pass may as well stay for the next one.
            wrapped.set_reshard_after_backward(last, recurse=not self._parallel.reshard_after_forward)
            wrapped.set_is_last_backward(last or self.offloaded)  # or each pass would wait for its last reduction
        return wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) and not last else nullcontext()


def check_expert_degree(model: Any, shards: int, degree: int) -> None:
    if degree == 1:
        return
    if not (layers := find_expert_layers(model)):
        family = model.config.model_type
        raise UserError(f"parallel.expert is {degree}, but this {family} has no experts that we can spread.")
    for stack in layers[0][1].parameters():
        if len(stack) % degree:
            raise UserError(f"parallel.expert ({degree}) must divide the number of experts ({len(stack)}).")
        if stack.shape[1] % (shards // degree):
            raise UserError(
                f"An expert's {stack.shape[1]:,} rows cannot be shared evenly by {shards // degree} ranks. "
                "Raise parallel.expert or parallel.replicate."
            )


def _distribute_experts(experts: nn.Module, mesh: DeviceMesh) -> nn.Module:
    for name, stack in list(experts.named_parameters()):
        own = stack.new_empty(len(stack) // mesh.size(), *stack.shape[1:])
        setattr(experts, name, nn.Parameter(DTensor.from_local(own, mesh, [Shard(0)]), stack.requires_grad))
    return experts
