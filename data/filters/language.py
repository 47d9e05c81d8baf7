"""Keep the texts or conversations that are in some languages, or those that are not.

python data/filters/language.py --input raw/ --output portuguese --language pt --lid-model fasttext-176
python data/filters/language.py --input raw/ --output bengali --language bn --method script

Several languages get a folder each. An existing language or language_score stays, with _ appended to its name.
langdetect knows 55 languages and needs no download. The least score is 0.65, or 0.85 for --method script.
fastText-176's labels become FineWeb-2's codes, and for a language with several scripts the text's own script decides.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.filters.identifying.flags import add_foreign_lines_flag
from llm_foundry.data.filters.precision.flags import PrecisionOptions, add_precision_flags
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.languages import parse_languages
from llm_foundry.shared.words.preparation import prepare_splitters


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="either")
    flags.add_output_flags(parser, "folder for the kept and rejected records", rejects=True, appends=True, urls=True)
    flags.add_languages_flag(parser)
    add = parser.add_argument
    add("--method", choices=["fasttext", "langdetect", "script"], default="fasttext", help="script counts letters")
    flags.add_identifier_flags(parser, "the second if not given", "0.65 if not given, and 0.85 for script")
    add("--thresholds", type=flags.local_path, metavar="PATH", help="take least scores and word lists from these")
    add("--invert", action="store_true", help="keep what would be rejected, and reject the rest")
    add_foreign_lines_flag(parser)
    add_precision_flags(parser)
    flags.add_task_flags(parser)
    return parser


def prepare(args: Args) -> list[str]:
    from llm_foundry.data.filters.precision.sources import list_split_languages

    return prepare_splitters(list_split_languages(parse_languages(args.language), args.options(PrecisionOptions)))


@script(build_parser, extra="data", own_download=True, prepare=prepare)
def main(args: Args) -> None:
    from llm_foundry.data.filters.identifying.stage import LanguageOptions, filter_language

    options, lists = args.options(LanguageOptions), args.options(PrecisionOptions)
    filter_language(args.input_options, args.output_options, args.task_options, options, lists)


if __name__ == "__main__":
    main()
