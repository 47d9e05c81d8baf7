"""Have a model answer a prompt for each record: rephrase, translate, score, or write dialogues.

    python synthetic/generate.py --input texts --output summaries --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --prompt 'Summarise this: {text}' --max-new-tokens 256 --limit 10
    python synthetic/generate.py --config synthetic/configs/rephrase.toml --input texts --output rephrased \\
        --model Qwen/Qwen3-32B --endpoint http://node7:8000/v1

{text} is the --text-key column, or else a row's `prompt`. Columns have any letter case, and a value that is not text is
written as JSON. All records are checked before a server starts, and one that lacks a column or text is rejected. Long
texts are split at paragraphs, or else at lines, sentences or words, but gym rows never are. A $ref in --schema must
point into the schema itself.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.generation.flags import WorkflowOptions, add_prompt_flags, add_workflow_flags


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_workflow_flags(parser, "folder for the replies")
    add_prompt_flags(parser)
    add = parser.add_argument
    add("--system-prompt", metavar="TEMPLATE", help="a system prompt, which is filled like --prompt")
    add("--variants", metavar="JSON", help="a list of objects; each result draws one, whose keys fill the prompt")
    add("--overlong", choices=["split", "truncate", "drop"], default="split", help="a text beyond --max-input-tokens")
    add("--schema", metavar="JSON", help="a JSON schema that replies must meet, or its file")
    what = "the reply is the record's text; the assistant's turn; metadata for the input's text; or the whole row"
    add("--write-as", choices=["text", "conversation", "labels", "row"], default="text", help=what)
    return parser


@script(build_parser, extra="synth", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.synthetic.workflows.prompting import PromptOptions, generate

    generate(args.options(PromptOptions), WorkflowOptions.of(args))


if __name__ == "__main__":
    main()
