"""Kernel selection: chooses from the settings, the device and what is installed.

A fast kernel is taken only after a trial against the plain one. One that the user named and that cannot be had is an
error. Otherwise the next is tried, and the log says why.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llm_foundry.distributed.modeling import families, fp8
from llm_foundry.distributed.modeling.fused_loss import CHUNK_LOGITS, LogitTransform, fused_cross_entropy
from llm_foundry.distributed.ops import attention, elementwise, grouped_mm, recurrences
from llm_foundry.distributed.ops.attention import Attention
from llm_foundry.distributed.ops.self_test import KernelTrial, TrialInputs, TrialResult
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.utils.errors import UserError, first_line, suggest
from llm_foundry.shared.utils.logs import log

# Relative errors. A wrong scale, mask or reset gives several times these.
TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 6e-2}  # a GPU may round float32 to TF32
FP8_TOLERANCE = 0.15
HUB_FLASH_3 = "kernels-community/flash-attn3"

Choice = tuple[Callable[..., Any] | None, str, str]
"""A fast kernel or None, its name, and the reason."""


@dataclass(frozen=True)
class DeviceInfo:
    """The device and precision that kernels are chosen for."""

    device: torch.device
    capability: tuple[int, int] | None
    """A GPU's compute capability."""
    dtype: torch.dtype

    @classmethod
    def detect(cls, device: torch.device, bf16: bool | None) -> "DeviceInfo":
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        if bf16 is None:
            bf16 = capability is not None and capability >= (8, 0)
        return cls(device, capability, torch.bfloat16 if bf16 else torch.float32)


@dataclass(frozen=True)
class FastKernel:
    """A fast kernel, how to load it, and the GPUs that it runs on."""

    name: str
    load: Callable[[], Callable[..., Any]]
    """It raises ImportError or NotImplementedError where the kernel is not to be had."""
    oldest: tuple[int, int] | None = (8, 0)
    """The oldest GPU that runs it. None: the CPU does too."""
    newest: int = 99
    needs_bf16: bool = True
    tolerance: float | None = None

    def find_obstacle(self, machine: DeviceInfo) -> str | None:
        if self.oldest is None:
            return None
        if machine.capability is None:
            return "needs a GPU"
        if machine.capability < self.oldest or machine.capability[0] > self.newest:
            return "does not run on compute capability {}.{}".format(*machine.capability)
        return "needs bf16" if self.needs_bf16 and machine.dtype != torch.bfloat16 else None


@dataclass(frozen=True)
class KernelVerdict:
    """A candidate's kernel if it passed its trial, or else why not."""

    kernel: Callable[..., Any] | None = None
    obstacle: str | None = None
    """Why it cannot be tried here."""
    failure: str | None = None
    """How its trial went wrong."""
    outcome: TrialResult | None = None


@dataclass(frozen=True)
class KernelOperation:
    """Something that a model computes, with the kernels for it from the best on."""

    setting: str
    plain_name: str
    candidates: Sequence[FastKernel]
    trials: Callable[[TrialInputs], list[KernelTrial]]

    def try_kernel(self, candidate: FastKernel, machine: DeviceInfo) -> KernelVerdict:
        if obstacle := candidate.find_obstacle(machine):
            return KernelVerdict(obstacle=obstacle)
        kernel = None
        try:
            kernel = candidate.load()
            outcomes = [trial.run(kernel) for trial in self.trials(TrialInputs(machine.device, machine.dtype))]
        except Exception as error:  # each library fails in its own way
            if isinstance(error, ImportError) and error.name and ".so" not in str(error):
                return KernelVerdict(obstacle=f"needs {error.name}, which is not installed")
            if isinstance(error, NotImplementedError) and kernel is None:
                return KernelVerdict(obstacle=first_line(error))
            return KernelVerdict(failure=f"failed: {first_line(error)}")
        outcome = TrialResult(max(each.error for each in outcomes), max(each.leak for each in outcomes))
        if outcome.leak != 0:
            return KernelVerdict(failure="leaks between documents", outcome=outcome)
        if outcome.error > (candidate.tolerance or TOLERANCE[machine.dtype]):
            return KernelVerdict(failure=f"differs from the plain path by {outcome.error:.0%}", outcome=outcome)
        return KernelVerdict(kernel, outcome=outcome)


@dataclass
class Kernels:
    """The kernels that a model uses. The defaults are the plain ones, and None keeps transformers' own code."""

    attention: Attention | None = None
    convolution: recurrences.Convolution = recurrences.convolution
    delta_rule: recurrences.DeltaRule = recurrences.delta_rule
    scan: recurrences.Scan = recurrences.scan
    grouped_product: grouped_mm.GroupedProduct = grouped_mm.looped_mm
    norm: elementwise.Norm | None = None
    gate: elementwise.Gate | None = None
    rotation: elementwise.Rotation | None = None
    compiled: bool = False
    compile_backend: str | None = None
    """What compiles the loss and the experts, if anything does."""
    attention_in_graph: bool = False
    """Whether attention is compiled with its layer. If not, it runs between two graphs."""
    names: dict[str, str] = field(default_factory=dict)
    """What was chosen for each operation."""


def _make_attention_operation(model: Any, training: TrainingConfig) -> KernelOperation:
    flash = [
        FastKernel("flash_attention_3", partial(attention.load_flash_attention, "flash_attn_interface"), newest=9),
        FastKernel(HUB_FLASH_3, partial(attention.load_cached_hub_attention, HUB_FLASH_3), newest=9),
        FastKernel("flash_attention_4", partial(attention.load_flash_attention, "flash_attn.cute"), (9, 0)),
        FastKernel("flash_attention_2", partial(attention.load_flash_attention, "flash_attn")),
        FastKernel("torch_varlen", attention.load_torch_varlen),
    ]
    if "/" in (name := training.attn_implementation):
        flash = [FastKernel(name, partial(attention.load_hub_attention, name))]
    elif getattr(model.config, "attention_dropout", 0):
        flash = [candidate for candidate in flash if candidate.name == "flash_attention_2"]
    windowed = {window is not None for window in families.get_attention_windows(model)} or {False}

    def trials(examples: TrialInputs) -> list[KernelTrial]:
        sizes = families.get_head_sizes(model)
        return [KernelTrial(attention.sdpa, examples.attention(*sizes, each), 3) for each in windowed]

    return KernelOperation("attn_implementation", "sdpa", flash, trials)


def list_operations(model: Any, training: TrainingConfig, machine: DeviceInfo) -> dict[str, KernelOperation]:
    """Return the operations that this model has, under their names in `Kernels`."""
    found: dict[str, KernelOperation] = {}

    def add(key: str, setting: str, fast: FastKernel, plain: Any, example: Any, *sizes: Any, by_token: int = 0) -> None:
        found[key] = KernelOperation(
            setting, "PyTorch", [fast], lambda made: [KernelTrial(plain, example(made, *sizes), by_token)]
        )

    if training.fp8:
        load = partial(fp8.make_linear_function, training.fp8, training.fp8_emulate)
        fast = FastKernel(training.fp8, load, None if training.fp8_emulate else (8, 9), tolerance=FP8_TOLERANCE)
        add("fp8", "fp8", fast, torch.nn.functional.linear, TrialInputs.product)
    if not families.has_fast_path(model):
        return found
    found["attention"] = _make_attention_operation(model, training)
    delta, mamba = families.find_delta_layers(model), families.find_mamba_layers(model)
    setting = "use_recurrent_kernels"
    for layer in delta[:1]:
        fast = FastKernel("flash-linear-attention", recurrences.load_fla_delta_rule)
        sizes = (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
        add("delta_rule", setting, fast, recurrences.delta_rule, TrialInputs.recurrence, *sizes, True, by_token=5)
    for layer in mamba[:1]:
        fast = FastKernel("flash-linear-attention", recurrences.load_fla_scan)
        sizes = (layer.num_heads, layer.ssm_state_size, layer.head_dim)
        add("scan", setting, fast, recurrences.scan, TrialInputs.recurrence, *sizes, False, by_token=4)
    for layer in (delta + mamba)[:1]:
        fast = FastKernel("causal-conv1d", recurrences.load_causal_conv1d, (7, 0), needs_bf16=False)
        sizes = (layer.conv_dim, layer.conv_kernel_size, layer.conv1d.bias is not None)
        add("convolution", setting, fast, recurrences.convolution, TrialInputs.convolution, *sizes, by_token=1)
    for _, experts in families.find_expert_layers(model)[:1]:
        fast = FastKernel("grouped_mm", lambda: grouped_mm.grouped_mm, machine.capability and (8, 0))
        sizes = experts.down_proj.shape[1:]
        add("grouped_product", "use_grouped_mm", fast, grouped_mm.looped_mm, TrialInputs.grouped_product, *sizes)

    width, offset, setting = model.config.hidden_size, families.get_norm_offset(model), "use_liger_kernel"
    liger = partial(FastKernel, "Liger", oldest=(7, 0), needs_bf16=False)
    add("norm", setting, liger(elementwise.load_liger_rms_norm), elementwise.rms_norm, TrialInputs.norm, width, offset)
    if families.find_swiglu_layers(model):
        add("gate", setting, liger(elementwise.load_liger_swiglu), elementwise.swiglu, TrialInputs.gate, width)
    if model.config.model_type in families.FULLY_ROTATED:
        sizes = families.get_head_sizes(model)
        add("rotation", setting, liger(elementwise.load_liger_rope), elementwise.rope, TrialInputs.rotation, *sizes)
    return found


def make_compile_operation(training: TrainingConfig) -> KernelOperation:
    """Return torch.compile as an operation. Its trial tests the compiler; the layers are checked with the model."""
    backend = training.torch_compile_backend
    if backend not in (backends := torch.compiler.list_backends(())):
        raise UserError(f"training.torch_compile_backend is unknown. {suggest(backend, backends)}")
    load = partial(torch.compile, elementwise.swiglu, backend=backend)
    fast = FastKernel(backend, load, None if training.torch_compile else (8, 0), needs_bf16=False)
    return KernelOperation(
        "torch_compile", "off", [fast], lambda made: [KernelTrial(elementwise.swiglu, made.gate(64))]
    )


def _make_loss_operation(model: Any, training: TrainingConfig, machine: DeviceInfo) -> KernelOperation:
    """Return the compiled loss as an operation. It writes its own gradient, which no other check at start-up sees."""
    backend, vocabulary = training.torch_compile_backend, model.config.get_text_config().vocab_size
    tokens = min(CHUNK_LOGITS[machine.device.type] // vocabulary + 100, 4096)  # a GPU's code depends on both sizes

    def plain(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")

    def fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return fused_cross_entropy(hidden, weight, None, targets, LogitTransform(), compile_backend=backend)

    fast = FastKernel("the compiled loss", lambda: fused, None)
    return KernelOperation(
        "torch_compile", "PyTorch", [fast], lambda made: [KernelTrial(plain, made.loss(tokens, vocabulary))]
    )


def select_kernels(model: Any, training: TrainingConfig, machine: DeviceInfo) -> Kernels:
    """Choose for a model that may still be on the meta device."""
    kernels, known, name = Kernels(), families.has_fast_path(model), training.attn_implementation
    if not known:
        _refuse_fast_kernels(model, training)
    if known and name != "eager":
        kernels.attention = attention.sdpa
    reasons: dict[str, list[str]] = {}

    def choose(key: str, operation: KernelOperation, unless: str | None = None) -> Callable[..., Any] | None:
        kernel, kernels.names[key], why = _choose(operation, getattr(training, operation.setting), machine, unless)
        reasons.setdefault(f"{kernels.names[key]} ({why})", []).append(key.replace("_", " "))
        return kernel

    # Compiling fuses what Liger fuses and more, and would have to stop at each of Liger's kernels.
    unless = "Liger was asked for" if training.use_liger_kernel else None if known else "an untested family"
    kernels.compiled = bool(choose("compile", make_compile_operation(training), unless))
    kernels.compile_backend = training.torch_compile_backend if kernels.compiled else None
    if kernels.compiled and machine.capability and not choose("loss", _make_loss_operation(model, training, machine)):
        kernels.compile_backend = None
    for key, operation in list_operations(model, training, machine).items():
        unless = "compiling fuses it" if kernels.compiled and operation.setting == "use_liger_kernel" else None
        if (kernel := choose(key, operation, unless)) and key != "fp8":
            setattr(kernels, key, kernel)
    for choice, keys in reasons.items():
        log.info(f"{', '.join(keys).capitalize()}: {choice}")
    if kernels.compiled and kernels.attention:
        obstacle = _find_tracing_obstacle(kernels.attention, model, training, machine)
        kernels.attention_in_graph = not obstacle
        log.info(f"Attention runs {f'between compiled graphs ({obstacle})' if obstacle else 'inside compiled graphs'}")
    return kernels


def _find_tracing_obstacle(kernel: Attention, model: Any, training: TrainingConfig, machine: DeviceInfo) -> str | None:
    """Try an attention kernel again, compiled as one graph. Only one that is a custom operator can pass."""
    if getattr(model.config, "attention_dropout", 0):
        return "the trial cannot check dropout"
    load = partial(torch.compile, kernel, backend=training.torch_compile_backend, fullgraph=True, dynamic=False)
    verdict = _make_attention_operation(model, training).try_kernel(FastKernel("compiled", load, None), machine)
    return None if verdict.kernel else f"as one graph, it {verdict.obstacle or verdict.failure}"


def _choose(operation: KernelOperation, asked: bool | str | None, machine: DeviceInfo, unless: str | None) -> Choice:
    """Choose an operation's kernel. `unless` is a reason against a fast one that nobody asked for."""
    if asked in (False, "sdpa", "eager"):
        return None, str(asked or operation.plain_name), f"as training.{operation.setting} says"
    if asked not in (None, "auto"):
        return _require_kernel(operation, asked, machine)
    return (None, operation.plain_name, unless) if unless else _pick_first_passing(operation, machine)


def _require_kernel(operation: KernelOperation, asked: bool | str | None, machine: DeviceInfo) -> Choice:
    setting = f"training.{operation.setting}"
    if not (candidate := next((each for each in operation.candidates if asked in (True, each.name)), None)):
        raise UserError(f"{setting} asks for {asked}, which has no attention_dropout. Take flash_attention_2 or sdpa.")
    verdict = operation.try_kernel(candidate, machine)
    if not (verdict.kernel and verdict.outcome):
        raise UserError(f"{setting} asks for {candidate.name}, which {verdict.obstacle or verdict.failure}.")
    return verdict.kernel, candidate.name, f"as {setting} says, within {verdict.outcome.error:.1e} of plain"


def _pick_first_passing(operation: KernelOperation, machine: DeviceInfo) -> Choice:
    passed_over: dict[str, list[str]] = {}
    for candidate in operation.candidates:
        verdict = operation.try_kernel(candidate, machine)
        if verdict.kernel and verdict.outcome:
            passed = f"passed its trial, within {verdict.outcome.error:.1e} of plain"
            return verdict.kernel, candidate.name, "; ".join([*_describe_skipped(passed_over), passed])
        if verdict.failure:
            log.warning(f"{candidate.name} is not used, since its trial at start-up {verdict.failure}.")
        passed_over.setdefault(verdict.obstacle or "failed its trial", []).append(candidate.name)
    return None, operation.plain_name, "; ".join(_describe_skipped(passed_over))


def _describe_skipped(passed_over: dict[str, list[str]]) -> list[str]:
    return [f"{', '.join(names)}: {obstacle}" for obstacle, names in passed_over.items()]


def _refuse_fast_kernels(model: Any, training: TrainingConfig) -> None:
    asked = [key for key in ("use_liger_kernel", "use_recurrent_kernels", "use_grouped_mm") if getattr(training, key)]
    asked += [] if training.attn_implementation in ("auto", "sdpa", "eager") else ["attn_implementation"]
    if asked:
        known = ", ".join(sorted(families.FAMILIES))
        raise UserError(f"training.{asked[0]} is not available for {model.config.model_type}, only for {known}.")
    log.info(f"Layers: transformers' own code (the fast path does not know {model.config.model_type})")
