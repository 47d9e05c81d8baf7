"""Record traces of an agent that solves tasks with Python, graded and ready for alignment/sft.py.

python synthetic/agents/record.py --input tasks.jsonl --output traces --language pt --model Qwen/Qwen3-32B
python synthetic/agents/record.py --input tasks.jsonl --output traces --backend litellm --model PROVIDER/NAME

A task has a `prompt`, and may have an `id` and a `ground_truth`. The model's code runs on this machine, in a sandbox.

The code's folder, under $TMPDIR, is also its HOME. Its environment has only PATH, TZ and the paths to Python, libraries
and certificates. A file or a step's output may have 256 MiB, and a web page 8 MiB. If all tasks together fill the job's
memory, the kernel kills a task rather than the server. The first call of final_answer counts.

With --backend litellm, --endpoint replaces the provider's URL, and --concurrency defaults to 32. If the provider lacks
a setting, the run stops: leave it out with --extra-body '{"seed": null}'.
"""

import runpy
from contextlib import closing
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.generation.flags import WorkflowOptions, add_workflow_flags
from llm_foundry.shared.serving.options import BACKENDS
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.utils.files import digest
from llm_foundry.synthetic.agents.isolation.limits import SandboxLimits, add_limit_flags
from llm_foundry.synthetic.agents.traces.turns import code_tags


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_workflow_flags(parser, "folder for the traces", (*BACKENDS, "litellm"))
    parser.set_defaults(text_key="prompt")
    parser.set_defaults(repetition_penalty=1.0)  # code must repeat its names, and an answer the digits that it saw
    add, count = parser.add_argument_group("the agent").add_argument, flags.at_least(1)
    add("--language", default="en", help="of the prompts, the web tools and numbers: en or pt")
    add("--language-file", type=flags.local_path, metavar="FILE", help="another language, or prompts of your own")
    add("--truth-key", metavar="KEY", help="a field that every task must have; ground_truth is used where present")
    add("--max-steps", type=count, default=10, metavar="N", help="a task without an answer by then is rejected")
    add("--plan", action="store_true", help="ask for a plan before the first step")
    add("--code-tags", type=code_tags, default="<code> </code>", metavar="TAGS", help="two tags, or markdown")
    add("--raw", action="store_true", help="also write every task's steps, status, answer and timing to raw/")
    what = "tasks at once; twice --concurrency, up to 1,024, or 256 without Landlock, or 8 with --container"
    add("--agents", type=count, metavar="N", help=what)
    add_limit_flags(parser)
    return parser


@script(build_parser, extra="agents", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.shared.generation.stage import run_workflow
    from llm_foundry.synthetic.agents.languages import AgentLanguage
    from llm_foundry.synthetic.agents.traces.workflow import AgentOptions, AgentWorkflow

    options, limits = args.options(AgentOptions), args.options(SandboxLimits)
    language = AgentLanguage.load(args.language, args.language_file)
    run = WorkflowOptions.of(args)
    workflow = AgentWorkflow(options, limits, language, args.agents, [*run.reading.input, str(run.out.output)])
    settings = settings_of(options) | settings_of(limits, without=SandboxLimits.EXCLUDED_FROM_FINGERPRINT)
    with closing(workflow.launcher):
        run_workflow(workflow, settings | {"language": language.code, "texts": digest(language.texts)}, run)


if __name__ == "__main__":
    main()
