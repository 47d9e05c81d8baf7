"""Stand-ins for libraries that run on a GPU only: their signatures and conventions, computed token by token."""

import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from types import ModuleType

import torch
from torch.nn.functional import conv1d, normalize, silu

# The leading parameters in the libraries' sources, up to the last that we use.
SIGNATURES = {
    "flash_attn.flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p "
    "softmax_scale causal window_size",
    "flash_attn_interface.flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
    "seqused_q seqused_k softmax_scale causal qv q_descale k_descale v_descale window_size",
    "flash_attn.cute.flash_attn_varlen_func": "q k v qv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
    "min_seqlen_k seqused_q seqused_k gather_kv_indices page_table softmax_scale causal window_size",
    "causal_conv1d.causal_conv1d_fn": "x weight bias seq_idx initial_states return_final_states final_states_out "
    "activation",
    "fla.ops.simple_gla.chunk_simple_gla": "q k v g g_gamma scale initial_state output_final_state state_v_first "
    "cu_seqlens cu_seqlens_cpu",
    "fla.ops.gated_delta_rule.chunk_gated_delta_rule": "q k v g beta scale initial_state output_final_state "
    "use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens cu_seqlens_cpu",
    "liger_kernel.transformers.functional.liger_rms_norm": "X W eps offset casting_mode in_place",
    "liger_kernel.transformers.functional.liger_swiglu": "a b",
    "liger_kernel.transformers.functional.liger_rope": "q k cos sin",
}


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, **options):
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert causal
    assert max_seqlen_q == max_seqlen_k >= cu_seqlens_q.diff().max()
    places, (left, _) = torch.arange(len(q)), options.get("window_size", (len(q), 0))
    back, document = places[:, None] - places, torch.bucketize(places, cu_seqlens_q, right=True)
    k, v = (part.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * options["softmax_scale"]
    hidden = (back < 0) | (back > left) | (document[:, None] != document)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v).to(q.dtype)


def varlen_attn_of_torch_2_11(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux=None, scale=None, window_size=(-1, -1)
):
    assert query.shape == key.shape == value.shape
    options = {"softmax_scale": scale} | ({"window_size": window_size} if window_size[0] >= 0 else {})
    return flash_attn_varlen_func(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, window_size[1] == 0, **options)


@contextmanager
def install_torchs_flash_attention():
    """Give the CPU the two kernels under torch's varlen_attn, and yield the list of calls to them."""
    calls = []

    def attend(q, k, v, bounds, longest, scale, window_size_left, **_):
        options = {"window_size": (window_size_left, 0)} if window_size_left >= 0 else {}
        with torch.autocast("cpu", enabled=False):
            return flash_attn_varlen_func(
                q, k, v, bounds, bounds, longest, longest, True, softmax_scale=scale, **options
            )

    def forward(q, k, v, bounds, _, longest, *rest, **options):
        calls.append("forward")
        output = torch.empty_like(q).copy_(attend(q, k, v, bounds, longest, **options))
        return output, torch.zeros(q.shape[1], len(q)), *(torch.empty(0) for _ in range(3))

    def backward(grad, q, k, v, output, logsumexp, bounds, _, longest, *rest, **options):
        calls.append("backward")

        def differentiate():
            leaves = [part.detach().requires_grad_() for part in (q, k, v)]
            return torch.autograd.grad(attend(*leaves, bounds, longest, **options), leaves, grad)

        with ThreadPoolExecutor(1) as pool:  # autograd is off in this thread, inside an operator
            grads = pool.submit(differentiate).result()
        return tuple(torch.empty_like(part).copy_(own) for part, own in zip((q, k, v), grads, strict=True))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def causal_conv1d_fn(x, weight, bias, seq_idx, activation):
    assert (x.stride(1), x.stride(0) % 8, x.stride(2) % 8, seq_idx.dtype, activation) == (1, 0, 0, torch.int32, "silu")
    filters, bias = weight[:, None].float(), None if bias is None else bias.float()

    def convolve(part):
        return conv1d(torch.nn.functional.pad(part, (weight.shape[1] - 1, 0)), filters, bias, groups=len(weight))

    rows = [
        row.split(numbers.unique_consecutive(return_counts=True)[1].tolist(), 1)
        for row, numbers in zip(x.float(), seq_idx, strict=True)
    ]
    return silu(torch.stack([torch.cat([convolve(part) for part in row], 1) for row in rows])).to(x.dtype)


def chunk_simple_gla(q, k, v, g, cu_seqlens, cu_seqlens_cpu, scale=None, beta=None):
    assert len(q) == 1
    assert cu_seqlens.dtype == torch.int64
    outputs = []
    for start, stop in pairwise(cu_seqlens_cpu.tolist()):
        state = torch.zeros(*k.shape[2:], v.shape[-1])
        for place in range(start, stop):
            query, key, value = (part[0, place].float() for part in (q, k, v))
            state = state * g[0, place, :, None, None].exp()
            if beta is not None:
                value = beta[0, place, :, None] * (value - (key[..., None] * state).sum(1))
            state = state + key[..., None] * value[:, None]
            outputs.append((query[..., None] * state).sum(1) * (scale or q.shape[-1] ** -0.5))
    return torch.stack(outputs)[None].to(v.dtype), None


def chunk_gated_delta_rule(q, k, use_qk_l2norm_in_kernel, **rest):
    assert use_qk_l2norm_in_kernel
    return chunk_simple_gla(normalize(q.float(), dim=-1, eps=1e-3), normalize(k.float(), dim=-1, eps=1e-3), **rest)


def liger_rms_norm(X, W, eps, offset, casting_mode, in_place):
    return torch.rms_norm(X.float(), W.shape, W.float() + offset, eps).to(X.dtype)


def liger_swiglu(a, b):
    return silu(a) * b


def liger_rope(q, k, cos, sin):
    turn = torch.complex(cos.float(), sin.float()).chunk(2, -1)[0][:, None]
    turned = (torch.complex(*part.float().chunk(2, -1)) * turn for part in (q, k))
    return tuple(torch.cat([part.real, part.imag], -1).to(q.dtype) for part in turned)


def install(monkeypatch, *starts, spoil=lambda given: given):
    """Make the functions whose names start so importable, and return the list of calls to them."""
    calls = []
    for path in (path for path in SIGNATURES if path.startswith(starts)):
        *packages, name = path.split(".")
        for depth in range(1, len(packages) + 1):
            if (package := ".".join(packages[:depth])) not in sys.modules:
                monkeypatch.setitem(sys.modules, package, ModuleType(package))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [inspect.Parameter(word, kind, default=None) for word in SIGNATURES[path].split()]
        )

        def call(*arguments, path=path, name=name, signature=signature, **keywords):
            calls.append(path)
            with torch.autocast("cpu", enabled=False):
                result = globals()[name](**spoil(signature.bind(*arguments, **keywords).arguments))
            return (result, None) if ".cute." in path else result

        monkeypatch.setattr(sys.modules[package], name, call, raising=False)
    return calls
