"""torchtitan 0.3's Trainer.train_step, with its chunked loss and without activation checkpointing.

It knows no CPU, so there it is told that the CPU is its device. Neither of its attentions for documents has a
backward pass on a CPU, so there it gets its SDPA module, which goes across the documents of a row.
"""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torchtitan.tools import utils

from llm_foundry.tools.benchmarks.peers.workload import ADAMW, MAX_GRAD_NORM, PeerWorkload, StepClock


def _use_cpu() -> None:
    """Its modules copy these two names when they are imported, so this comes before."""
    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        **{name: getattr(torch.cpu, name) for name in ("set_device", "current_device", "device_count")},
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=1),
        memory_stats=lambda _: defaultdict(int),
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )


def _build_model_spec(work: PeerWorkload) -> Any:
    from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm
    from torchtitan.models.common.attention import FlexAttention, ScaledDotProductAttention
    from torchtitan.models.common.config_utils import make_ffn_config, make_gqa_config
    from torchtitan.models.llama3 import model_registry
    from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock

    shape, normal = work.model, {"weight": partial(torch.nn.init.normal_, std=0.02)}
    width, heads, vocabulary = shape["hidden_size"], shape["num_attention_heads"], shape["vocab_size"]

    def make_norm() -> Any:
        return RMSNorm.Config(normalized_shape=width, param_init={"weight": torch.nn.init.ones_})

    def make_block() -> Any:
        attention = make_gqa_config(
            dim=width,
            n_heads=heads,
            n_kv_heads=shape["num_key_value_heads"],
            wqkv_param_init=normal,
            wo_param_init=normal,
            inner_attention=FlexAttention.Config() if work.on_gpu else ScaledDotProductAttention.Config(),
            rope=ComplexRoPE.Config(dim=width // heads, max_seq_len=work.seq_len),
            fuse_qkv=True,
        )
        inner = shape["intermediate_size"]
        feed_forward = make_ffn_config(dim=width, hidden_dim=inner, w1_param_init=normal, w2w3_param_init=normal)
        return Llama3TransformerBlock.Config(
            attention_norm=make_norm(), attention=attention, ffn_norm=make_norm(), feed_forward=feed_forward
        )

    spec = model_registry("debugmodel")
    spec.state_dict_adapter = None
    spec.model = Llama3Model.Config(
        dim=width,
        vocab_size=vocabulary,
        enable_weight_tying=shape["tie_word_embeddings"],
        tok_embeddings=Embedding.Config(num_embeddings=vocabulary, embedding_dim=width, param_init=normal),
        layers=[make_block() for _ in range(shape["num_hidden_layers"])],
        norm=make_norm(),
        lm_head=Linear.Config(in_features=width, out_features=vocabulary, param_init=normal),
    )
    return spec


def train(work: PeerWorkload, folder: Path, clock: StepClock) -> float:
    if not work.on_gpu:
        _use_cpu()
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.components.metrics import MetricsProcessor
    from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
    from torchtitan.config import CompileConfig, TrainingConfig
    from torchtitan.trainer import Trainer

    os.environ["LOCAL_RANK"] = "0"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl" if work.on_gpu else "gloo", store=store, rank=0, world_size=1)
    torch.autograd.set_multithreading_enabled(False)  # as it does when it makes the group itself
    columns = (
        each.split(work.micro_batch_rows) for each in (work.rows["input_ids"], work.rows["position_ids"], work.targets)
    )
    batches = [({"input": ids, "positions": places}, targets) for ids, places, targets in zip(*columns, strict=True)]
    trainer = Trainer.Config(
        model_spec=_build_model_spec(work),
        dump_folder=str(folder / "titan"),
        tokenizer=SimpleNamespace(build=lambda **_: None),
        dataloader=SimpleNamespace(build=lambda **_: batches),
        loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=work.model["vocab_size"])),
        optimizer=default_adamw(**ADAMW),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0, decay_ratio=0),
        training=TrainingConfig(
            local_batch_size=work.micro_batch_rows,
            global_batch_size=work.batch_rows,
            seq_len=work.seq_len,
            steps=work.steps,
            max_norm=MAX_GRAD_NORM,
            mixed_precision_param="bfloat16" if work.on_gpu else "float32",
            disable_cuda_graphs=not work.on_gpu,
        ),
        activation_checkpoint=None,
        compile=CompileConfig(enable=work.compiled),
        metrics=MetricsProcessor.Config(log_freq=1),
    ).build()
    losses, iterator = [], trainer.batch_generator(trainer.dataloader)
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.append(loss)
    for _ in range(work.steps):  # its own loop calls a function that torch 2.13 lacks
        trainer.step += 1
        trainer.train_step(iterator)
    trainer.close()
    torch.distributed.destroy_process_group()
    return float(losses[-1])
