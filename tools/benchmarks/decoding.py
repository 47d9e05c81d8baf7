"""Compare the transformers server's decoding with `generate`, on a batch and on one request at a time.

    python tools/benchmarks/decoding.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Rates are of wanted tokens for each second of CPU time. Replies are of all lengths up to --max-new-tokens.
"""

import json
import runpy
import time
from collections.abc import Callable
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder, or a name on the Hub")
    add("--batch-size", type=flags.at_least(1), default=64, metavar="N", help="requests")
    add("--max-new-tokens", type=flags.at_least(1), default=32, metavar="N", help="in the longest reply")
    return parser


def measure_rate(work: Callable[[], object], tokens: int) -> float:
    started = time.process_time()
    work()
    return round(tokens / (time.process_time() - started), 1)


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    from llm_foundry.shared.serving.batch_decoder import DecodingRow, decode_batch
    from llm_foundry.shared.serving.options import SamplingParams

    model, size, most = AutoModelForCausalLM.from_pretrained(args.model), args.batch_size, args.max_new_tokens
    lengths = [most - row * most // size for row in range(size)]
    rows = [DecodingRow([0], SamplingParams(max_new_tokens=n, seed=row), set(), []) for row, n in enumerate(lengths)]

    def generate(count: int) -> object:
        ids, settings = torch.zeros(count, 1, dtype=torch.long), {"do_sample": True, "top_k": 0, "eos_token_id": None}
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, **settings)

    rates = {"ours": measure_rate(lambda: list(decode_batch(model, None, rows)), sum(lengths))}
    rates["generate_batched"] = measure_rate(lambda: generate(size), sum(lengths))
    model.float()
    rates["generate_alone_in_float32"] = measure_rate(lambda: generate(1), most)
    print(json.dumps(rates | {"ratio": round(rates["ours"] / max(list(rates.values())[1:]), 2)}, indent=2))


if __name__ == "__main__":
    main()
