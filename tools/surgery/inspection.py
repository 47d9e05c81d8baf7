"""What a config says of a model: its parameters, how it fits its tokenizer, and a learning rate for it."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_foundry.distributed.modeling.architecture import build_config_without_tokenizer, load_pretrained_config
from llm_foundry.distributed.modeling.families import has_fast_path
from llm_foundry.distributed.modeling.flops import count_active_parameters
from llm_foundry.distributed.planner.report import get_default_seq_len
from llm_foundry.distributed.planner.rules import count_training_flops, suggest_rate_and_batch
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.models.names import parse_hub_name
from llm_foundry.shared.models.tokenizer import get_vocab_size, load_tokenizer
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.surgery.reset import find_attention_weights
from llm_foundry.tools.surgery.resize import find_tokens_without_row

_USUAL_VOCABULARY, _MOST_SHOWN = 32_000, 20


@dataclass(frozen=True)
class InspectOptions:
    """Settings of inspect_model.py."""

    tokenizer: str | None = None
    tokens: int | None = None
    seq_len: int | None = None
    json: bool = False


def download_without_weights(section: dict[str, Any], options: InspectOptions) -> None:
    """Fetch the config and the tokenizer, for --download-only. A folder may have yet to be written."""
    if parse_hub_name(origin := section.get("name_or_path", "")):
        load_pretrained_config(origin)
    if parse_hub_name(tokenizer := options.tokenizer or origin):
        load_tokenizer(tokenizer)


def inspect_model(section: dict[str, Any], options: InspectOptions) -> dict[str, Any]:
    """Return the report on a run's [model] section."""
    origin = section.get("name_or_path")
    has_own = origin and (not Path(origin).is_dir() or any(Path(origin).glob("tokenizer*")))
    tokenizer = load_tokenizer(name) if (name := options.tokenizer or (has_own and origin)) else None
    sized = section.keys() & {"vocab_size", "name_or_path", "config_file"}
    size = 1 if sized else get_vocab_size(tokenizer) if tokenizer else _USUAL_VOCABULARY
    model = build_empty_model(build_config_without_tokenizer(section, size))
    config = model.config.get_text_config()
    report = {
        "model_type": model.config.model_type,
        "parameters": model.num_parameters(),
        "active_parameters": _count_active(model),
        "parts": _count_parts(model),
        "rows": config.vocab_size,
        "tied": model.get_input_embeddings().weight is getattr(model.get_output_embeddings(), "weight", None),
    }
    if tokenizer is not None:
        missing = find_tokens_without_row(tokenizer, config.vocab_size)
        spare = config.vocab_size - (len(tokenizer) - len(missing))
        report["tokenizer"] = {"tokens": len(tokenizer), "spare_rows": spare, "tokens_without_row": missing}
    if options.tokens:
        seq_len = options.seq_len or get_default_seq_len(config)
        sizes = config.num_hidden_layers, config.hidden_size, seq_len, options.tokens
        rate, batch = suggest_rate_and_batch(*sizes)
        report["training"] = {"tokens": options.tokens, "seq_len": seq_len, "compute": count_training_flops(*sizes)}
        report["training"] |= {"learning_rate": rate, "global_batch_tokens": batch}
    return report


def _count_active(model: Any) -> int:
    stacks = [weight for name, weight in model.named_parameters() if ".experts." in name]
    if has_fast_path(model) or not stacks:
        return count_active_parameters(model)
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    if not isinstance(chosen, int) or len({len(weight) for weight in stacks}) > 1 or max(w.ndim for w in stacks) < 3:
        raise UserError(f"How many experts a token uses in {model.config.model_type} cannot be told from its config.")
    return int(model.num_parameters() - sum(weight[chosen:].numel() for weight in stacks))


def _count_parts(model: Any) -> dict[str, int]:
    attention, parts = find_attention_weights(model), Counter[str]()
    ends = {getattr(model.get_output_embeddings(), "weight", None): "head"}
    ends[model.get_input_embeddings().weight] = "embedding"
    for name, weight in model.named_parameters():
        inner = "attention" if name in attention else "experts" if ".experts." in name else "the rest"
        parts[ends.get(weight, inner)] += weight.numel()
    return dict(parts)


def print_report(section: dict[str, Any], options: InspectOptions) -> None:
    report = inspect_model(section, options)
    if options.json:
        print(json.dumps(report, indent=2))
        return
    print(f"Model:      {report['model_type']}")
    print(f"Parameters: {report['parameters']:,}, of which {report['active_parameters']:,} are active")
    for part, count in report["parts"].items():
        print(f"  {part:<10}{count:>16,}{count / report['parameters']:>8.1%}")
    print(f"Embedding:  {report['rows']:,} rows, {'tied to' if report['tied'] else 'apart from'} the head")
    if fit := report.get("tokenizer"):
        missing = fit["tokens_without_row"]
        print(f"Tokenizer:  {fit['tokens']:,} tokens, {len(missing):,} without a row; {fit['spare_rows']:,} spare rows")
        if missing:
            print(" ", *map(repr, missing[:_MOST_SHOWN]), *["… (--json lists all)"] * (len(missing) > _MOST_SHOWN))
    if run := report.get("training"):
        print(f"Compute:    {run['compute']:.2e} FLOPs for {run['tokens']:,} tokens in rows of {run['seq_len']:,}")
        print(
            f"Suggested:  a learning rate of {run['learning_rate']:.2e} and a global batch of "
            f"{run['global_batch_tokens']:,} tokens, for a dense model from scratch with AdamW"
        )
