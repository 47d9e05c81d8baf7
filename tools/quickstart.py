"""Go from raw text to a small trained model. tools/quickstart.sh installs what this needs, then runs it.

bash tools/quickstart.sh
bash tools/quickstart.sh my-texts/ --language pt
"""

import runpy
from dataclasses import asdict, replace
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import ROOT, Parser, script
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.files import digest, read_json
from llm_foundry.tools.starter.scripts import run_script

SEQ_LEN, BATCH_ROWS, MOST_STEPS, MOST_EPOCHS = 128, 16, 500, 4
DOCUMENTATION_BYTES = 3_000_000


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("inputs", metavar="INPUT", nargs="*", help="files, folders or globs; without any, Python's own documentation")
    flags.add_input_flags(parser, required=False)
    add("--language", default="eng_Latn", help="of the input, such as por_Latn, por or pt")
    add("--thresholds", metavar="PATH", help="as for quality.py")
    add("--steps", type=flags.at_least(1), help=f"{MOST_STEPS} if not given, and fewer for little text")
    add("--output", type=flags.local_path, help="a folder under runs/ if not given")
    add("--overwrite", action="store_true", help="replace stages that other settings or inputs made")
    return parser


@script(extra="data,tokenizer,distributed")
def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse(argv)
    from llm_foundry.shared.inputs.discovery import discover
    from llm_foundry.shared.languages import language_code
    from llm_foundry.tools.starter.documentation import write_documentation
    from llm_foundry.tools.starter.summary import print_summary

    inputs, language = args.inputs + (args.input or []), language_code(args.language)
    options = replace(flags.options(flags.InputOptions, args), input=inputs)
    reading = ["--thresholds", args.thresholds] if args.thresholds else []
    for name, default in asdict(flags.InputOptions(inputs)).items():
        if (value := getattr(options, name)) != default:
            reading += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    found = [each.identities for each in discover(options, args.output)]
    name = digest([found, options.settings(), args.thresholds, args.steps])[:6]
    run = args.output or Path("runs") / f"quickstart-{language}-{name}"

    def step(name: str, *arguments: object) -> None:
        run_script(name, *arguments, *(["--overwrite"] if args.overwrite else []))

    if not inputs:
        if language != "eng_Latn":
            raise UserError(f"The built-in text is English. Give an input in {language}.")
        inputs = [run / "documentation"]
        if not (run / "clean").exists():  # libraries get updated, and a started run must keep its input
            write_documentation(inputs[0], DOCUMENTATION_BYTES)

    clean, unique, tok, tokens, split = (run / name for name in ("clean", "unique", "tokenizer", "tokens", "split"))
    step("data/filters/quality", "--input", *inputs, "--output", clean, "--language", language, *reading)
    if args.download_only:
        return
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

    data = read_json(packed["train"] / "manifest.json")
    rows = data["counts"]["rows"]
    steps = args.steps or min(MOST_STEPS, max(50, MOST_EPOCHS * rows // BATCH_ROWS))
    step(
        "distributed/train",
        *("--config", ROOT / "distributed/configs/tiny.toml", "--tokenizer", tok),
        *("--datasets", packed["train"], "--validation", packed["validation"]),
        *("--checkpoint", run / "checkpoints" / digest([data["fingerprint"], steps])[:6], "--output", run / "model"),
        *("--set", f"training.max_steps={steps}", f"training.per_device_train_batch_size={BATCH_ROWS}"),
    )
    print_summary(run)


if __name__ == "__main__":
    main()
