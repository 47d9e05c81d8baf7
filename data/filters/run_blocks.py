"""Run a list of datatrove blocks, stock or your own. The file of --blocks defines it as `pipeline`.

python data/filters/run_blocks.py --input english --blocks data/configs/blocks/c4.py --output c4
python data/filters/run_blocks.py --input clean --blocks data/configs/blocks/sample_stats.py --output measured

An entry is a block, or a function of (data, rank, world_size) that yields documents. A dropped document is rejected
with the filter's reason, or as dropped_by_NAME, and further ones count as added. An exclusion_writer is not used. What
a block counts with stat_update is in the manifest's counts.blocks. Statistics go to
OUT/stats/NAME/GROUP/STAT/metric.json, and rule out --append. The groups fqdn and suffix need a url. With --executor
jobs, only the file itself travels.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser)
    flags.add_output_flags(parser, "folder for the records and statistics", rejects=True, appends=True, urls=True)
    what = "a Python file whose `pipeline` is a list of blocks, without a reader or a writer"
    parser.add_argument("--blocks", type=flags.local_path, required=True, metavar="FILE", help=what)
    flags.add_task_flags(parser, gpus=True)
    return parser


def check(args: Args) -> None:
    from llm_foundry.data.filters.pipelines.loading import BlocksFile

    BlocksFile.load(args.blocks)


@script(build_parser, extra="data", check=check, own_download=True)
def main(args: Args) -> None:
    from llm_foundry.data.filters.pipelines.stage import run_blocks

    run_blocks(args.input_options, args.output_options, args.task_options, args.blocks)


if __name__ == "__main__":
    main()
