"""Kernel selection: chooses from the settings, the device and what is installed.

A fast kernel is taken only after a trial against the plain one. One that the user named and that cannot be had is an
error. Otherwise the next is tried, and the log says why.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from llm_foundry.distributed.modeling import families, fp8
from llm_foundry.distributed.ops import attention, elementwise, grouped_mm, recurrences
from llm_foundry.distributed.ops.attention import Attention
from llm_foundry.distributed.ops.self_test import Examples, Outcome, Trial
from llm_foundry.distributed.run_config import Training
from llm_foundry.shared.utils.errors import UserError, first_line, suggest
from llm_foundry.shared.utils.logs import log

# Relative errors. A wrong scale, mask or reset gives several times these.
TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 6e-2}  # a GPU may round float32 to TF32
FP8_TOLERANCE = 0.15

Choice = tuple[Callable[..., Any] | None, str, str]
"""A fast kernel or None, its name, and the reason."""


@dataclass(frozen=True)
class Machine:
    """The device and precision that kernels are chosen for."""

    device: torch.device
    capability: tuple[int, int] | None
    """A GPU's compute capability."""
    dtype: torch.dtype

    @classmethod
    def of(cls, device: torch.device, bf16: bool | None) -> "Machine":
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        if bf16 is None:
            bf16 = capability is not None and capability >= (8, 0)
        return cls(device, capability, torch.bfloat16 if bf16 else torch.float32)


@dataclass(frozen=True)
class Candidate:
    """A fast kernel, how to load it, and the GPUs that it runs on."""

    name: str
    load: Callable[[], Callable[..., Any]]
    oldest: tuple[int, int] | None = (8, 0)
    """The oldest GPU that runs it. None: the CPU does too."""
    newest: int = 99
    needs_bf16: bool = True
    tolerance: float | None = None

    def obstacle(self, machine: Machine) -> str | None:
        if self.oldest is None:
            return None
        if machine.capability is None:
            return "needs a GPU"
        if machine.capability < self.oldest or machine.capability[0] > self.newest:
            return "does not run on compute capability {}.{}".format(*machine.capability)
        return "needs bf16" if self.needs_bf16 and machine.dtype != torch.bfloat16 else None


@dataclass(frozen=True)
class Verdict:
    """A candidate's kernel if it passed its trial, or else why not."""

    kernel: Callable[..., Any] | None = None
    obstacle: str | None = None
    """Why it cannot be tried here."""
    failure: str | None = None
    """How its trial went wrong."""
    outcome: Outcome | None = None


@dataclass(frozen=True)
class Operation:
    """Something that a model computes, with the kernels for it from the best on."""

    setting: str
    plain_name: str
    candidates: Sequence[Candidate]
    trials: Callable[[Examples], list[Trial]]

    def judge(self, candidate: Candidate, machine: Machine) -> Verdict:
        if obstacle := candidate.obstacle(machine):
            return Verdict(obstacle=obstacle)
        try:
            kernel = candidate.load()
            outcomes = [trial.run(kernel) for trial in self.trials(Examples(machine.device, machine.dtype))]
        except Exception as error:  # each library fails in its own way
            if isinstance(error, ImportError) and error.name and ".so" not in str(error):
                return Verdict(obstacle=f"needs {error.name}, which is not installed")
            return Verdict(failure=f"failed: {first_line(error)}")
        outcome = Outcome(max(each.error for each in outcomes), max(each.leak for each in outcomes))
        if outcome.leak != 0:
            return Verdict(failure="leaks between documents", outcome=outcome)
        if outcome.error > (candidate.tolerance or TOLERANCE[machine.dtype]):
            return Verdict(failure=f"differs from the plain path by {outcome.error:.0%}", outcome=outcome)
        return Verdict(kernel, outcome=outcome)


@dataclass
class Kernels:
    """The kernels that a model uses. The defaults are the plain ones, and None keeps transformers' own code."""

    attention: Attention | None = None
    convolution: recurrences.Convolution = recurrences.convolution
    delta_rule: recurrences.DeltaRule = recurrences.delta_rule
    scan: recurrences.Scan = recurrences.scan
    grouped_product: grouped_mm.GroupedProduct = grouped_mm.one_by_one
    norm: elementwise.Norm | None = None
    gate: elementwise.Gate | None = None
    rotation: elementwise.Rotation | None = None
    compiled: bool = False
    names: dict[str, str] = field(default_factory=dict)
    """What was chosen for each operation."""


def _attention_operation(model: Any, training: Training) -> Operation:
    flash = [
        Candidate("flash_attention_3", partial(attention.load_flash_attention, "flash_attn_interface"), newest=9),
        Candidate("flash_attention_4", partial(attention.load_flash_attention, "flash_attn.cute"), (9, 0)),
        Candidate("flash_attention_2", partial(attention.load_flash_attention, "flash_attn")),
        Candidate("torch_varlen", attention.torch_varlen),
    ]
    if "/" in (name := training.attn_implementation):
        flash = [Candidate(name, partial(attention.from_hub, name))]
    elif getattr(model.config, "attention_dropout", 0):
        flash = [candidate for candidate in flash if candidate.name == "flash_attention_2"]
    windowed = {window is not None for window in families.attention_windows(model)} or {False}

    def trials(examples: Examples) -> list[Trial]:
        return [Trial(attention.sdpa, examples.attention(*families.head_sizes(model), each), 3) for each in windowed]

    return Operation("attn_implementation", "sdpa", flash, trials)


def operations(model: Any, training: Training, machine: Machine) -> dict[str, Operation]:
    """Return the operations that this model has, under their names in `Kernels`."""
    found: dict[str, Operation] = {}

    def add(key: str, setting: str, fast: Candidate, plain: Any, example: Any, *sizes: Any, by_token: int = 0) -> None:
        found[key] = Operation(setting, "PyTorch", [fast], lambda made: [Trial(plain, example(made, *sizes), by_token)])

    if training.fp8:
        load = partial(fp8.product, training.fp8, training.fp8_emulate)
        fast = Candidate(training.fp8, load, None if training.fp8_emulate else (8, 9), tolerance=FP8_TOLERANCE)
        add("fp8", "fp8", fast, torch.nn.functional.linear, Examples.product)
    if not families.is_known(model):
        return found
    found["attention"] = _attention_operation(model, training)
    delta, mamba, setting = families.delta_layers(model), families.mamba_layers(model), "use_recurrent_kernels"
    for layer in delta[:1]:
        fast = Candidate("flash-linear-attention", recurrences.fla_delta_rule)
        sizes = (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
        add("delta_rule", setting, fast, recurrences.delta_rule, Examples.recurrence, *sizes, True, by_token=5)
    for layer in mamba[:1]:
        fast = Candidate("flash-linear-attention", recurrences.fla_scan)
        sizes = (layer.num_heads, layer.ssm_state_size, layer.head_dim)
        add("scan", setting, fast, recurrences.scan, Examples.recurrence, *sizes, False, by_token=4)
    for layer in (delta + mamba)[:1]:
        fast = Candidate("causal-conv1d", recurrences.causal_conv1d, (7, 0), needs_bf16=False)
        sizes = (layer.conv_dim, layer.conv_kernel_size, layer.conv1d.bias is not None)
        add("convolution", setting, fast, recurrences.convolution, Examples.convolution, *sizes, by_token=1)
    for _, experts in families.expert_layers(model)[:1]:
        fast = Candidate("grouped_mm", lambda: grouped_mm.grouped_mm, machine.capability and (8, 0))
        sizes = experts.down_proj.shape[1:]
        add("grouped_product", "use_grouped_mm", fast, grouped_mm.one_by_one, Examples.grouped_product, *sizes)

    width, offset, setting = model.config.hidden_size, families.norm_offset(model), "use_liger_kernel"
    liger = partial(Candidate, "Liger", oldest=(7, 0), needs_bf16=False)
    add("norm", setting, liger(elementwise.liger_rms_norm), elementwise.rms_norm, Examples.norm, width, offset)
    if families.gated_layers(model):
        add("gate", setting, liger(elementwise.liger_swiglu), elementwise.swiglu, Examples.gate, width)
    if model.config.model_type in families.FULLY_ROTATED:
        sizes = families.head_sizes(model)
        add("rotation", setting, liger(elementwise.liger_rope), elementwise.rope, Examples.rotation, *sizes)
    return found


def compile_operation(training: Training) -> Operation:
    """Return torch.compile as an operation. Its trial tests the compiler; the layers are checked with the model."""
    backend = training.torch_compile_backend
    if backend not in (backends := torch.compiler.list_backends(())):
        raise UserError(f"training.torch_compile_backend is unknown. {suggest(backend, backends)}")
    load = partial(torch.compile, elementwise.swiglu, backend=backend)
    fast = Candidate(backend, load, None if training.torch_compile else (8, 0), needs_bf16=False)
    return Operation("torch_compile", "off", [fast], lambda made: [Trial(elementwise.swiglu, made.gate(64))])


def select(model: Any, training: Training, machine: Machine) -> Kernels:
    """Choose for a model that may still be on the meta device."""
    kernels, known, name = Kernels(), families.is_known(model), training.attn_implementation
    if not known:
        _refuse_fast_kernels(model, training)
    if known and name != "eager":
        kernels.attention = attention.sdpa
    reasons: dict[str, list[str]] = {}

    def choose(key: str, operation: Operation, unless: str | None = None) -> Callable[..., Any] | None:
        kernel, kernels.names[key], why = _decide(operation, getattr(training, operation.setting), machine, unless)
        reasons.setdefault(f"{kernels.names[key]} ({why})", []).append(key.replace("_", " "))
        return kernel

    # Compiling fuses what Liger fuses and more, and would have to stop at each of Liger's kernels.
    unless = "Liger was asked for" if training.use_liger_kernel else None if known else "an untested family"
    kernels.compiled = bool(choose("compile", compile_operation(training), unless))
    for key, operation in operations(model, training, machine).items():
        unless = "compiling fuses it" if kernels.compiled and operation.setting == "use_liger_kernel" else None
        if (kernel := choose(key, operation, unless)) and key != "fp8":
            setattr(kernels, key, kernel)
    for choice, keys in reasons.items():
        log.info(f"{', '.join(keys).capitalize()}: {choice}")
    return kernels


def _decide(operation: Operation, asked: bool | str | None, machine: Machine, unless: str | None) -> Choice:
    """Choose an operation's kernel. `unless` is a reason against a fast one that nobody asked for."""
    if asked in (False, "sdpa", "eager"):
        return None, str(asked or operation.plain_name), f"as training.{operation.setting} says"
    if asked not in (None, "auto"):
        return _demanded(operation, asked, machine)
    return (None, operation.plain_name, unless) if unless else _first_fit(operation, machine)


def _demanded(operation: Operation, asked: bool | str | None, machine: Machine) -> Choice:
    setting = f"training.{operation.setting}"
    if not (candidate := next((each for each in operation.candidates if asked in (True, each.name)), None)):
        raise UserError(f"{setting} asks for {asked}, which has no attention_dropout. Take flash_attention_2 or sdpa.")
    verdict = operation.judge(candidate, machine)
    if not (verdict.kernel and verdict.outcome):
        raise UserError(f"{setting} asks for {candidate.name}, which {verdict.obstacle or verdict.failure}.")
    return verdict.kernel, candidate.name, f"as {setting} says, within {verdict.outcome.error:.1e} of plain"


def _first_fit(operation: Operation, machine: Machine) -> Choice:
    passed_over: dict[str, list[str]] = {}
    for candidate in operation.candidates:
        verdict = operation.judge(candidate, machine)
        if verdict.kernel and verdict.outcome:
            passed = f"passed its trial, within {verdict.outcome.error:.1e} of plain"
            return verdict.kernel, candidate.name, "; ".join([*_wording(passed_over), passed])
        if verdict.failure:
            log.warning(f"{candidate.name} is not used, since its trial at start-up {verdict.failure}.")
        passed_over.setdefault(verdict.obstacle or "failed its trial", []).append(candidate.name)
    return None, operation.plain_name, "; ".join(_wording(passed_over))


def _wording(passed_over: dict[str, list[str]]) -> list[str]:
    return [f"{', '.join(names)}: {obstacle}" for obstacle, names in passed_over.items()]


def _refuse_fast_kernels(model: Any, training: Training) -> None:
    asked = [key for key in ("use_liger_kernel", "use_recurrent_kernels", "use_grouped_mm") if getattr(training, key)]
    asked += [] if training.attn_implementation in ("auto", "sdpa", "eager") else ["attn_implementation"]
    if asked:
        raise UserError(
            f"training.{asked[0]} is not available for {model.config.model_type}, only for "
            f"{', '.join(sorted(families.FAMILIES))}."
        )
    log.info(f"Layers: transformers' own code (the fast path does not know {model.config.model_type})")
