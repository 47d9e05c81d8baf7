"""Fetch a model, data set or Space from the Hub, or the files of it that match patterns.

python tools/download.py --repo HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' '*.safetensors' --output smol
python tools/download.py --repo hf://datasets/HuggingFaceFW/fineweb-2 --include 'data/por_Latn/test/*' --dry-run

All files come from one commit. The same command fetches only what is missing, and other patterns add to the folder.
Files that you put there are never replaced. In a pattern, * also matches slashes, and FOLDER/ all that is below it.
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
    add("--repo", type=hub_repo, required=True, help="OWNER/NAME, hf://datasets/OWNER/NAME or hf://spaces/…")
    add("--revision", default="main", help="a branch, tag or commit")
    add("--output", type=flags.local_path, help="folder for the files; the Hub's cache if not given")
    add("--include", nargs="+", metavar="PATTERN", help="only files that match, such as '*.json'")
    add("--exclude", nargs="+", metavar="PATTERN", help="no files that match")
    add("--workers", type=flags.at_least(1), default=8, metavar="N", help="files at once")
    add(
        "--overwrite", action="store_true", help="replace a download of another repository or commit, or a changed file"
    )
    add("--dry-run", action="store_true", help="list the files and their sizes; write nothing")
    return parser


@script(build_parser, extra="tokenizer")
def main(args: Args) -> None:
    from llm_foundry.tools.hub.download import DownloadOptions, download

    download(args.options(DownloadOptions))


if __name__ == "__main__":
    main()
