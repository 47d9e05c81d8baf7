"""Upload a folder, files or a run's checkpoints to the Hub: privately, and only what is not there yet.

python tools/upload.py --input model --repo group/model --dry-run
python tools/upload.py --input checkpoints --checkpoints --repo group/model
python tools/upload.py --input README.md LICENSE --repo group/model --all-branches
python tools/upload.py --input shards --repo hf://datasets/group/corpus

Of a finished stage, its results go up with any README, licence or notice, but not its logs, rejected records,
signatures, takedown entries or milestones. Only tokens and packed rows keep their manifest, without the command. Hidden
files, logs/, wandb/, Slurm's logs and links to folders are skipped unless each is an --input. An unfinished or damaged
stage, or a checkpoint with optimizer state, stops the upload unless you --exclude it. Patterns are as in download.py.

A private repository is never made public, and a Space must exist already. --checkpoints takes a pretraining run's
--checkpoint folder or a post-trained model with milestones, also during training. It needs the distributed extra, and
one model's memory and room in $LLM_FOUNDRY_CACHE to export a checkpoint that is no milestone.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.hub import hub_repo


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--input", nargs="+", type=flags.local_path, required=True, help="files, or folders whose content goes up")
    add("--repo", type=hub_repo, required=True, help="OWNER/NAME or hf://datasets/OWNER/NAME; created if need be")
    add("--branch", help="created if need be; main if not given")
    add("--all-branches", action="store_true", help="to each branch that the repository has")
    add("--checkpoints", action="store_true", help="each step of the input as a model, to the branch step-N")
    add("--step", nargs="+", type=flags.at_least(1), metavar="N", help="only these checkpoints")
    add("--path-in-repo", default="", metavar="FOLDER", help="to put the files into")
    add("--include", nargs="+", metavar="PATTERN", help="only files that match, such as '*.json'")
    add("--exclude", nargs="+", metavar="PATTERN", help="no files that match")
    add("--public", action="store_true", help="create a public repository, or write to one")
    add("--overwrite", action="store_true", help="remove earlier weights or data that lie beside the new ones")
    add("--append", action="store_true", help="add the new weights or data to those")
    add("--dry-run", action="store_true", help="compare with the Hub and list what would change")
    return parser


@script(build_parser, extra="tokenizer")
def main(args: Args) -> None:
    from llm_foundry.tools.hub.upload import UploadOptions, upload

    upload(args.options(UploadOptions))


if __name__ == "__main__":
    main()
