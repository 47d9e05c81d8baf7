"""Write a corpus without the listed pages, sites or ids, and say which other outputs of a project have them.

python tools/takedown.py --input runs/pt/unique --output runs/pt/cleared --urls request.csv --project runs/pt

rejected/ has each removed record's id, URL and matching entries, and no text. MinHash's signatures are not copied.
Under --domains, an entry with a path means all below it. Records without a URL are counted, and it is an error if none
has one. The search runs on this machine's --workers, also with --executor slurm.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="any")
    flags.add_output_flags(parser, "folder for the other records")
    add, path = parser.add_argument, flags.local_path
    add("--urls", nargs="+", type=path, metavar="FILE", help="lists of pages; a bare example.com is the whole site")
    add("--domains", nargs="+", type=path, metavar="FILE", help="lists of sites, with their subdomains")
    add("--ids", nargs="+", type=path, metavar="FILE", help="lists of records' ids, or of SOURCE:ID")
    add("--url-key", default="url", metavar="KEY", help="the field that holds a record's URL")
    add(
        "--project", type=path, metavar="FOLDER", help="search the outputs below this folder, and print which have them"
    )
    add("--json", action="store_true", help="print that as JSON lines, with the documents' ids")
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.tools.takedowns.lists import ListOptions, TakedownList
    from llm_foundry.tools.takedowns.stage import take_down
    from llm_foundry.tools.takedowns.tracing import print_findings

    if args.project and not args.project.is_dir():
        raise UserError(f"--project {args.project}: no such folder.")
    if args.json and not args.project:
        raise UserError("--json prints what --project finds. Give that too.")
    listed = TakedownList(lists := args.options(ListOptions))
    take_down(args.input_options, args.output_options, args.task_options, lists, listed)
    if args.project:
        print_findings(args.project, args.input_options, listed, args.workers, args.json)


if __name__ == "__main__":
    main()
