"""Keep the documents that pass FineWeb-2's quality filters, repair their text, and mask personal data.

python data/filters/quality.py --input raw/ --output clean --language en
python data/filters/quality.py --input 'raw/*.parquet' --output clean --language pt --thresholds por_Latn.yml

--thresholds takes FineWeb-2's folder of YAML files, one such file, a JSON bundle keyed by language, or the output of
calibrate.py. Without it, English has FineWeb's values, and the others come from commit d0defb2 of FineWeb-2. A rejected
record has its rule's measure and limit. Lines with only | are removed from the kept texts.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.filters.personal.flags import MaskOptions, add_mask_flags
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.words.preparation import prepare_splitters


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser)
    flags.add_output_flags(parser, "folder for the kept and rejected records", rejects=True, appends=True, urls=True)
    flags.add_language_flag(parser)
    flags.add_thresholds_flag(parser)
    flags.add_token_count_flag(parser)
    add_mask_flags(parser)
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True, prepare=lambda args: prepare_splitters([args.language]))
def main(args: Args) -> None:
    from llm_foundry.data.filters.fineweb.stage import filter_quality

    reading, out, tasks = args.input_options, args.output_options, args.task_options
    filter_quality(reading, out, tasks, args.language, args.thresholds, args.options(MaskOptions), args.tokenizer)


if __name__ == "__main__":
    main()
