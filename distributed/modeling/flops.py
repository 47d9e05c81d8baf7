"""Model FLOPs utilisation."""

from typing import Any

import torch

# Dense bfloat16 peaks in TFLOPS. The first entry whose words all occur in the card's name applies.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "A100": 312,
    "A40": 150,
}


def peak_flops(card: str) -> float | None:
    words = set(card.replace("-", " ").split())
    return next((peak * 1e12 for name, peak in PEAKS.items() if set(name.split()) <= words), None)


def flops_per_token(model: Any, seq_len: int) -> float | None:
    """Return 6 x multiplied weights + 12 x layers x heads x head size x length, for dense transformers."""
    config = model.config.get_text_config()
    weights = list(model.parameters())
    if any(weight.ndim > 2 for weight in weights) or not getattr(config, "num_attention_heads", None):
        return None  # experts, convolutions and recurrences are counted differently
    embedding, head = (model.get_input_embeddings().weight, getattr(model.get_output_embeddings(), "weight", None))
    multiplied = sum(weight.numel() for weight in weights) - (0 if embedding is head else embedding.numel())
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return float(6 * multiplied + 12 * config.num_hidden_layers * config.num_attention_heads * head_size * seq_len)


def tokens_per_second_at_peak(model: Any, seq_len: int, device: torch.device, ranks: int) -> float | None:
    peak = peak_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    cost = flops_per_token(model, seq_len)
    return peak * ranks / cost if peak and cost else None
