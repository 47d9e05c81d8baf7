"""Runs the trials of Liger's and flash-linear-attention's real kernels in Triton's interpreter, and prints them."""

import json
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from liger_kernel.ops import rms_norm
from triton.runtime import autotuner, interpreter

import helpers

helpers.use_this_checkout()
convert = interpreter._implicit_cvt


def with_floats(value):
    """A compiled kernel gets a float argument as a tensor, and the interpreter leaves it a float."""
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return convert(value)


class Counter(int):
    """A compiled loop counts with a tensor, and the interpreter's with an int."""

    def to(self, dtype):
        return convert(int(self)).to(dtype)


if __name__ == "__main__":
    from llm_foundry.distributed.ops import elementwise, recurrences
    from llm_foundry.distributed.ops.self_test import KernelTrial, TrialInputs

    interpreter._implicit_cvt = with_floats
    autotuner.Autotuner._bench = lambda *_, **__: [1.0] * 3  # timing needs a driver
    rms_norm.rsqrt = lambda value: tl.rsqrt(value)  # the interpreter has no libdevice
    made = TrialInputs(torch.device("cpu"), torch.float32)
    trials = {
        "norm": (KernelTrial(elementwise.rms_norm, made.norm(32, 0.0)), elementwise.load_liger_rms_norm),
        "norm with offset": (KernelTrial(elementwise.rms_norm, made.norm(32, 1.0)), elementwise.load_liger_rms_norm),
        "gate": (KernelTrial(elementwise.swiglu, made.gate(32)), elementwise.load_liger_swiglu),
        "rotation": (KernelTrial(elementwise.rope, made.rotation(4, 2, 8)), elementwise.load_liger_rope),
        "scan": (KernelTrial(recurrences.scan, made.recurrence(2, 32, 64, False), 4), recurrences.load_fla_scan),
        "delta rule": (
            KernelTrial(recurrences.delta_rule, made.recurrence(2, 32, 64, True), 5),
            recurrences.load_fla_delta_rule,
        ),
    }
    for name, (trial, load) in trials.items():
        kernel = load()
        for module in [module for key, module in sys.modules.items() if key.startswith("fla.ops.")]:
            vars(module)["range"] = lambda *bounds: map(Counter, range(*bounds))
        print(json.dumps({"name": name} | vars(trial.run(kernel))), flush=True)
