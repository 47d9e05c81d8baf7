"""Have a model write its own replay data, text or chats, for training that should keep what it knows.

    python synthetic/replay.py --model HuggingFaceTB/SmolLM2-135M-Instruct --kind text --count 200 --output own-text
    python synthetic/replay.py --model Qwen/Qwen3-8B --kind chats --count 50000 --output own-chats

With --endpoint, give the model's --tokenizer. The server must take token ids at /v1/completions, as vLLM and SGLang do
and `transformers serve` does not. To have the model answer prompts of yours instead, use generate.py with
--write-as conversation --temperature 1 --top-k 0 --top-p 1 --repetition-penalty 1.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.generation.flags import WorkflowOptions, add_workflow_flags
from llm_foundry.shared.serving.options import SamplingParams


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--kind", choices=["text", "chats"], required=True, help="documents, or a user's turn with its answer")
    add("--count", type=count, required=True, metavar="N", help="records to write, before duplicates are removed")
    add("--attempts", type=count, default=8, metavar="N", help="for each record, until one is usable")
    add_workflow_flags(parser, "folder for the records", sampling=SamplingParams(max_new_tokens=1024), reads=False)
    return parser


@script(build_parser, extra="synth", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.synthetic.workflows.replaying import ReplayOptions, write_replay

    write_replay(args.options(ReplayOptions), WorkflowOptions.of(args))


if __name__ == "__main__":
    main()
