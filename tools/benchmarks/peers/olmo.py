"""OLMo-core 3.0's Trainer, with torch's attention, which goes across the documents of a row.

Its fused loss needs Triton, and its own recipes compile the plain one, as is done here.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from olmo_core.data import DataLoaderBase
from olmo_core.nn.attention import AttentionBackendName
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback
from olmo_core.train.train_module import TransformerTrainModule

from llm_foundry.tools.benchmarks.peers.workload import ADAMW, MAX_GRAD_NORM, PeerWorkload, StepClock


class _Rows(DataLoaderBase):
    def __init__(self, work: PeerWorkload, folder: Path) -> None:
        super().__init__(work_dir=folder, global_batch_size=work.batch_rows * work.seq_len)
        self._batches = list(
            zip(*(each.split(work.batch_rows) for each in (work.rows["input_ids"], work.targets)), strict=True)
        )

    @property
    def total_batches(self) -> int:
        return len(self._batches)

    def _iter_batches(self) -> Iterator[dict[str, torch.Tensor]]:
        return ({"input_ids": ids, "labels": targets} for ids, targets in self._batches)

    def get_mock_batch(self) -> dict[str, torch.Tensor]:
        return next(self._iter_batches())

    def reshuffle(self, epoch: int | None = None, **_: Any) -> None:
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Nothing is resumed."""


def train(work: PeerWorkload, folder: Path, clock: StepClock) -> float:
    shape, device, losses = work.model, "cuda" if work.on_gpu else "cpu", []

    class LossRecorder(Callback):
        def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
            losses.append(metrics.get("train/CE loss"))

    model = TransformerConfig.llama_like(
        d_model=shape["hidden_size"],
        vocab_size=shape["vocab_size"],
        n_layers=shape["num_hidden_layers"],
        n_heads=shape["num_attention_heads"],
        n_kv_heads=shape["num_key_value_heads"],
        feed_forward=FeedForwardConfig(hidden_size=shape["intermediate_size"], bias=False),
        tie_word_embeddings=shape["tie_word_embeddings"],
        attn_backend=AttentionBackendName.torch,
    ).build(init_device="meta")
    module = TransformerTrainModule(
        model,
        AdamWConfig(**ADAMW, fused=True),
        rank_microbatch_size=work.micro_batch_rows * work.seq_len,
        max_sequence_length=work.seq_len,
        autocast_precision=torch.bfloat16 if work.on_gpu else None,
        max_grad_norm=MAX_GRAD_NORM,
        device=torch.device(device),
    )
    if work.compiled:  # compile_model=True does this too, but only on a GPU
        module.model.apply_compile()
    trainer = TrainerConfig(
        save_folder=str(folder / "olmo"),
        device=device,
        max_duration=Duration.steps(work.steps),
        callbacks={"losses": LossRecorder()},
        no_checkpoints=True,
    )
    trainer.build(module, _Rows(work, folder)).fit()
    return float([loss for loss in losses if loss is not None][-1])
