"""Go from raw text to a small trained model. tools/quickstart.sh installs what this needs, then runs it.

bash tools/quickstart.sh
bash tools/quickstart.sh my-texts/ --language pt
"""

import importlib
import runpy
import shlex
import sys
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import ROOT, Parser, script
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.files import digest, read_json
from llm_foundry.shared.logs import redact

SEQ_LEN, BATCH_ROWS, MOST_STEPS, MOST_EPOCHS = 128, 16, 500, 4
DOCUMENTATION_BYTES = 3_000_000


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("input", nargs="*", help="files, folders or globs; without any, Python's own documentation")
    add("--input", dest="more_input", nargs="+", default=[], help="the same, as the stages spell it")
    add("--language", default="eng_Latn", help="of the input, such as por_Latn, por or pt")
    add("--thresholds", metavar="PATH", help="as for quality.py")
    add("--text-key", default="text", metavar="KEY", help="the field that holds the text")
    add("--split-text", choices=["file", "paragraph", "line"], default="file", help="as for quality.py")
    add("--encoding", type=flags.encoding, default="utf-8", help="as for quality.py")
    add("--steps", type=flags.at_least(1), help=f"{MOST_STEPS} if not given, and fewer for little text")
    add("--output", type=flags.local_path, help="a folder under runs/ if not given")
    return parser


def step(name: str, *arguments: object) -> None:
    """Show a script's command line and run it, in this process so that the libraries load only once."""
    words = [str(argument) for argument in arguments]
    print(f"\n$ python {name}.py {redact(shlex.join(words))}", file=sys.stderr, flush=True)
    importlib.import_module(f"llm_foundry.{name.replace('/', '.')}").main(words)


@script(extra="data,tokenizer,distributed")
def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse(argv)
    from llm_foundry.shared.languages import language_code
    from llm_foundry.tools.starter.documentation import write_documentation
    from llm_foundry.tools.starter.summary import print_summary

    inputs, language = args.input + args.more_input, language_code(args.language)
    reading = ["--text-key", args.text_key, "--split-text", args.split_text, "--encoding", args.encoding]
    reading += ["--thresholds", args.thresholds] if args.thresholds else []
    run = args.output or Path("runs") / f"quickstart-{language}-{digest([inputs, reading, args.steps])[:6]}"
    if not inputs:
        if language != "eng_Latn":
            raise UserError(f"The built-in text is English. Give an input in {language}.")
        inputs = [run / "documentation"]
        if not (run / "clean").exists():  # libraries get updated, and a started run must keep its input
            write_documentation(inputs[0], DOCUMENTATION_BYTES)

    clean, unique, tok, tokens, split = (run / name for name in ("clean", "unique", "tokenizer", "tokens", "split"))
    step("data/filters/quality", "--input", *inputs, "--output", clean, "--language", language, *reading)
    if (kept := read_json(clean / "manifest.json")["counts"]["written"]) < 2:
        raise UserError(
            f"{kept} document(s) passed the filters, and training needs two. Is the text in {language} "
            f"(--language), and is each document on its own (--split-text)? See {clean / 'rejected'}."
        )
    step("data/filters/minhash", "--input", clean, "--output", unique, "--language", language)
    step("tokenizer/train_bpe", "--input", unique, "--output", tok, "--vocab-size", 4096, "--allow-smaller")
    step("data/tokenization/encode", "--input", unique, "--output", tokens, "--tokenizer", tok)
    held_out = min(max(1, read_json(unique / "manifest.json")["counts"]["written"] // 30), 100)
    step("data/tokenization/split", "--input", tokens, "--output", split, "--validation", held_out)
    packed = {half: run / "packed" / half for half in ("train", "validation")}
    for half, folder in packed.items():
        step("data/tokenization/pack", "--input", split / half, "--output", folder, "--seq-len", SEQ_LEN)

    rows = read_json(packed["train"] / "manifest.json")["counts"]["rows"]
    steps = args.steps or min(MOST_STEPS, max(50, MOST_EPOCHS * rows // BATCH_ROWS))
    step(
        "distributed/train",
        *("--config", ROOT / "distributed/configs/tiny.toml", "--tokenizer", tok),
        *("--datasets", packed["train"], "--validation", packed["validation"]),
        *("--checkpoint", run / "checkpoints", "--output", run / "model"),
        *("--set", f"training.max_steps={steps}", f"training.per_device_train_batch_size={BATCH_ROWS}"),
    )
    print_summary(run)


if __name__ == "__main__":
    main()
