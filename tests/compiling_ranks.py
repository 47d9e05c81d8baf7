"""What each rank runs to count the graphs that each batch adds, in several layouts."""

import json
import sys
from functools import partial
from pathlib import Path

import torch

import helpers

helpers.use_this_checkout()


def count_graphs(world, parallel, training):
    from test_compiling import BATCHES, GRAPHS

    from llm_foundry.distributed.modeling.architecture import build_model_config
    from llm_foundry.distributed.training.build import build_objective
    from llm_foundry.distributed.training.parallelize import ParallelLayout
    from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig

    from training_helpers import LLAMA

    # A layer is larger than DDP's first bucket, at which torch would cut its graph.
    config = build_model_config(LLAMA | {"intermediate_size": 8192}, 100, None)
    layout, counts = ParallelLayout(ParallelConfig(**parallel), world), []
    training = TrainingConfig(torch_compile=True, torch_compile_backend="counting", **training)
    objective = build_objective(config, training, layout, None)
    objective.fused = False
    GRAPHS.clear()
    wrapped = layout.wrap(objective, BATCHES[0])
    for batch in BATCHES:
        wrapped(batch).backward()
        counts.append(len(GRAPHS))
        GRAPHS.clear()
    return counts


if __name__ == "__main__":
    from llm_foundry.shared.training.world import init_world

    torch.compile = partial(torch.compile, fullgraph=True)
    with init_world(True, 300) as world:
        found = [count_graphs(world, *layout) for layout in json.loads(sys.argv[2])]
        if world.is_main:
            Path(sys.argv[1]).write_text(json.dumps(found))
