"""transformers' Trainer, with its defaults."""

from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from llm_foundry.tools.benchmarks.peers.workload import ADAMW, MAX_GRAD_NORM, PeerWorkload, StepClock


class _OneGpuArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        return min(int(super().n_gpu), 1)  # Trainer would spread each batch over all of a node's GPUs


def train(work: PeerWorkload, folder: Path, clock: StepClock) -> float:
    # With a cache it would not keep packed documents apart.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **work.model, use_cache=False))
    arguments = _OneGpuArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=work.micro_batch_rows,
        gradient_accumulation_steps=work.accumulation,
        max_steps=work.steps,
        optim="adamw_torch_fused",
        learning_rate=ADAMW["lr"],
        lr_scheduler_type="constant",
        adam_beta2=ADAMW["betas"][1],
        weight_decay=ADAMW["weight_decay"],
        max_grad_norm=MAX_GRAD_NORM,
        use_cpu=not work.on_gpu,
        bf16=work.on_gpu,
        torch_compile=work.compiled,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = [dict(zip(work.rows, row, strict=True)) for row in zip(*work.rows.values(), strict=True)]
    (trainer := Trainer(model, arguments, train_dataset=rows)).train()
    return float([entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1])
