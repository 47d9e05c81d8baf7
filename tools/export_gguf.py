"""Write a model as GGUF for llama.cpp and Ollama, and check in llama.cpp that it has transformers' ids and logits.

python tools/export_gguf.py --model assistant --output assistant.gguf
python tools/export_gguf.py --model assistant --quantize Q4_K_M --input held_out.jsonl --output assistant-q4.gguf

Without --quantize, the file has the model's own dtype, which is float32 for our trainers' models. Types that need an
importance matrix are not offered. The figures are also in a hidden manifest beside the file. See docs/gguf.md.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.units import parse_memory

# Those of llama-quantize that need no importance matrix.
TYPES = "F32 F16 BF16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_0 Q4_K_M Q4_K_S Q4_0 IQ4_NL IQ4_XS Q3_K_L Q3_K_M Q3_K_S Q2_K"


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder, a checkpoint, or OWNER/NAME[@REVISION] on the Hub")
    flags.add_output_flags(parser, "a .gguf file; beside it goes a Modelfile, if Ollama can split the model's text")
    what = f"{TYPES}; the model's own dtype if not given"
    add("--quantize", type=str.upper, choices=TYPES.split(), metavar="TYPE", help=what)
    flags.add_input_flags(parser, required=False, expects="either")
    add("--sample-size", type=parse_memory, default="64M", metavar="SIZE", help="the most text to compare ids on")
    add("--scored-tokens", type=flags.at_least(16), default=4096, metavar="N", help="for logits and bits per byte")
    add("--assume-nfc", action="store_true", help="accept a tokenizer that normalises to NFC, which llama.cpp does not")
    add("--force-modelfile", action="store_true", help="write one even so, for an Ollama that you have checked")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="where its programs are, if not on PATH")
    flags.add_task_flags(parser, one_task=True)
    return parser


@script(build_parser, extra="tools")
def main(args: Args) -> None:
    from llm_foundry.tools.gguf_export.llama_cpp import LlamaCpp
    from llm_foundry.tools.gguf_export.stage import GgufOptions, export_gguf

    llama = LlamaCpp(args.llama_cpp, args.task_options.count_workers())
    export_gguf(args.options(GgufOptions), llama, args.input_options, args.output_options)


if __name__ == "__main__":
    main()
