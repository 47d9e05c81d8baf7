"""Count the bytes that the loss and an expert layer move, forward and backward, eager and compiled.

    python tools/benchmarks/memory_traffic.py

It runs the trainer's code on fake tensors in bfloat16, with a GPU's settings, and needs no GPU. The matrix products'
own operands and results are given apart from all else. On a GPU, the sum of the output layer's gradient over the chunks
is part of a product. The all-to-alls of expert parallelism are not counted.
"""

import json
import runpy
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.config import read_config
from llm_foundry.shared.utils.install import ROOT

CONFIGS = [ROOT / f"distributed/configs/{name}.toml" for name in ("qwen3-moe-30b", "mixtral-3b")]


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, positive = parser.add_argument, flags.at_least(1)
    add("--vocabularies", nargs="+", type=positive, default=[32_000, 50_257, 151_936], help="of the loss")
    add("--width", type=positive, default=2048, help="of the loss's hidden states")
    add("--tokens", type=positive, default=8192, help="in a micro-batch")
    add("--configs", nargs="+", type=Path, default=CONFIGS, help="of models with experts")
    add("--expert-degrees", nargs="+", type=positive, default=[1, 4], help="of expert parallelism")
    return parser


def count_loss(vocabulary: int, width: int, tokens: int, sharded: bool, compiled: bool) -> dict[str, float]:
    """Return the bytes for each logit. FSDP hands the loss a weight in bfloat16, and DDP one in float32."""
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    from llm_foundry.distributed.modeling import fused_loss
    from llm_foundry.distributed.modeling.fast_path import Patches
    from llm_foundry.tools.benchmarks.byte_counter import ByteCounter

    counter = ByteCounter()
    with Patches() as patches, FakeTensorMode(allow_non_fake_inputs=True):
        for name in ("CHUNK_LOGITS", "VOCABULARY_MULTIPLE"):  # the fake CPU stands for a GPU
            patches.set(fused_loss, name, {"cpu": getattr(fused_loss, name)["cuda"]})
        patches.set(fused_loss, "has_float32_output", lambda _: True)
        hidden = torch.empty(tokens, width, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.empty(vocabulary, width, dtype=torch.bfloat16 if sharded else torch.float32, requires_grad=True)
        arguments = hidden, weight, None, torch.empty(tokens, dtype=torch.int64), fused_loss.LogitTransform()
        with counter:
            loss = fused_loss.fused_cross_entropy(*arguments, compile_backend=counter.backend if compiled else None)
            torch.autograd.grad(loss, [hidden, weight])
    logits = tokens * vocabulary
    return {"outside": round(counter.outside_products / logits, 2), "products": round(counter.in_products / logits, 1)}


def count_experts(section: dict[str, Any], tokens: int, degree: int, compiled: bool) -> dict[str, float]:
    """Return the gigabytes of one layer's router and experts, under FSDP and with an even load. The router is eager."""
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    from llm_foundry.distributed.modeling.architecture import build_model_config
    from llm_foundry.distributed.modeling.experts import ExpertLayer
    from llm_foundry.distributed.modeling.families import find_expert_layers
    from llm_foundry.distributed.modeling.routing import RouterLoss
    from llm_foundry.distributed.ops.grouped_mm import grouped_mm
    from llm_foundry.shared.models.meta_model import build_empty_model
    from llm_foundry.tools.benchmarks.byte_counter import ByteCounter
    from llm_foundry.tools.benchmarks.simulation import _EvenExchange, fake_world

    config, counter = build_model_config(section, 32_000, None), ByteCounter()
    with fake_world(degree) as world, FakeTensorMode(allow_non_fake_inputs=True):
        model = build_empty_model(config, "cpu", torch.bfloat16)
        router, experts = find_expert_layers(model)[0]
        block = next(module for module in model.modules() if getattr(module, "experts", None) is experts)
        for name, stack in list(experts.named_parameters()):
            setattr(experts, name, torch.nn.Parameter(stack.new_empty(len(stack) // degree, *stack.shape[1:])))
        routing = RouterLoss(1, len(router.weight), world, 0.01, 0.001, True)
        routing.attention_mask = torch.ones(tokens, dtype=torch.bool)
        dispatcher = _EvenExchange(torch.distributed.group.WORLD) if degree > 1 else None
        backend = counter.backend if compiled else None
        ExpertLayer(0, router, experts, routing, grouped_mm, dispatcher, backend).install(setattr)
        hidden = torch.empty(1, tokens, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        with counter:
            torch.autograd.grad(block(hidden), [hidden, *block.parameters()], torch.empty_like(hidden))
    return {"outside": round(counter.outside_products / 1e9, 2), "products": round(counter.in_products / 1e9, 2)}


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    import torch

    def report(about: dict[str, Any], count: Any, *arguments: Any) -> None:
        torch.compiler.reset()  # each counter is a backend of its own, and recompilations are limited
        print(json.dumps(about | {"eager": count(*arguments, False), "compiled": count(*arguments, True)}), flush=True)

    for vocabulary in args.vocabularies:
        for strategy in ("fsdp", "ddp"):
            about = {"unit": "bytes a logit", "vocabulary": vocabulary, "strategy": strategy}
            report(about, count_loss, vocabulary, args.width, args.tokens, strategy == "fsdp")
    for config in args.configs:
        for degree in args.expert_degrees:
            about = {"unit": "GB a layer", "config": config.stem, "expert_degree": degree}
            report(about, count_experts, read_config(config)["model"], args.tokens, degree)


if __name__ == "__main__":
    main()
