"""Packing against TRL, and encoding and decontamination against datatrove.

python tools/benchmarks/tokenization.py --input text/*.jsonl.gz --tokenizer tok --against gsm8k.jsonl.gz
python tools/benchmarks/tokenization.py --input text/*.jsonl.gz --tokenizer tok --only-encoding --repeat 7
"""

import json
import os
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.benchmarks.measure import measure_peak_memory, read_rows, time_process
from llm_foundry.tools.pipeline.scripts import Script

SEQ_LEN = 2048
_DATATROVE = """
import sys
from datatrove.executor.local import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
root, eos = sys.argv[1:]
step = DocumentTokenizer(f"{root}/stock", f"{root}/tok/tokenizer.json", eos_token=eos, shuffle_documents=False)
LocalPipelineExecutor([JsonlReader(f"{root}/text"), step], logging_dir=f"{root}/logs").run()
"""


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--input", nargs="+", type=Path, required=True, help="gzipped JSON lines")
    add("--tokenizer", required=True, help="a folder, or a name on the Hub")
    add("--against", type=Path, help="a benchmark as gzipped JSON lines")
    add("--only-encoding", action="store_true", help="leave packing and decontamination out")
    add("--repeat", type=count, default=1, metavar="N", help="times that the input is in the file to encode")
    add("--copies", type=count, default=20, metavar="N", help="of the encoded documents, to pack")
    add("--lengths", type=count, default=100_000_000, metavar="N", help="made-up documents, to pack at scale")
    return parser


def time_in_turns(*sides: Callable[[int], object], turns: int = 3) -> list[float]:
    """Return each side's best time. They take turns, and each is told the turn's number."""
    best = [float("inf")] * len(sides)
    for turn in range(turns):
        for number, side in enumerate(sides):
            started = time.process_time()
            side(turn)
            best[number] = min(best[number], time.process_time() - started)
    return best


def measure_encoding(args: Args, root: Path) -> dict[str, float]:
    """Time both sides from file to file in a new process each, and the fastest library alone on texts in memory."""
    from llm_foundry.shared.models.text_encoder import load_fast_backend
    from llm_foundry.shared.models.tokenizer import load_tokenizer, serialize_backend

    (tokenizer := load_tokenizer(args.tokenizer)).save_pretrained(root / "tok")
    (root / "text").mkdir()
    (root / "text/all.jsonl.gz").write_bytes(b"".join(path.read_bytes() for path in args.input) * args.repeat)
    _, peer = time_process("-c", _DATATROVE, root, tokenizer.eos_token)
    words = ["--input", root / "text", "--tokenizer", root / "tok", "--workers", 1, "--no-bos"]
    _, own = time_process(ROOT / "data/tokenization/encode.py", *words, "--output", root / "tokens")
    if len({b"".join(map(Path.read_bytes, sorted((root / side).rglob("*.ds")))) for side in ("stock", "tokens")}) > 1:
        raise FoundryError("The two sides' ids differ.")
    texts = [row["text"] for row in read_rows(root / "text/all.jsonl.gz")]
    found = {"megabytes": sum(len(text.encode()) for text in texts) / 1e6}
    found |= {"datatrove_seconds": peer, "our_seconds": own, "ratio": peer / own}
    serialised, started = serialize_backend(tokenizer), time.process_time()
    if fast := load_fast_backend(serialised):
        for start in range(0, len(texts), 100):
            fast.encode_batch_flat(texts[start : start + 100], split_special_tokens=True)
        found["fastokens_alone_seconds"] = time.process_time() - started
    return found


def measure_packing(args: Args, root: Path) -> dict[str, Any]:
    import datasets
    import pyarrow
    from trl import pack_dataset

    from llm_foundry.shared.tokens.dataset import open_dataset
    from llm_foundry.tools.benchmarks.token_stores import write_store

    store = open_dataset(str(root / "tokens"))
    documents = [row[0].tolist() for row in store.rows()]
    write_store(root / "many", [documents] * args.copies, store.manifest["tokenizer"]["vocab_size"])
    column = pyarrow.array(documents * args.copies, pyarrow.list_(pyarrow.int32()))
    table = datasets.Dataset(pyarrow.table({"input_ids": column}))
    datasets.disable_progress_bars()
    tokens, rows = args.copies * sum(map(len, documents)), []

    def theirs(turn: int) -> None:
        rows.append(len(pack_dataset(table, SEQ_LEN, "bfd_split")))

    def ours(name: str, *more: str) -> Callable[[int], None]:
        words = ["--input", root / "many", "--seq-len", SEQ_LEN, *more]
        return lambda turn: Script("data/tokenization/pack.py").run(*words, "--output", root / f"{name}{turn}")

    peer, index, copy = time_in_turns(theirs, ours("index"), ours("copy", "--materialize"))
    fills = {"trl": tokens / rows[0] / SEQ_LEN, "ours": open_dataset(str(root / "index0")).manifest["fill"]}
    seconds = {"trl": peer, "index": index, "materialized": copy}
    return {"documents": len(table), "seconds": seconds, "ratio": peer / index, "fill": fills}


def measure_packing_at_scale(args: Args, root: Path) -> dict[str, Any]:
    from llm_foundry.tools.benchmarks.token_stores import write_lengths

    write_lengths(root / "lengths", args.lengths)
    words = ["--input", root / "lengths", "--output", root / "large", "--seq-len", SEQ_LEN]
    peak = measure_peak_memory([ROOT / "data/tokenization/pack.py", *words])
    manifest = json.loads((root / "large/manifest.json").read_text())
    return {"documents": args.lengths, "seconds": manifest["seconds"], "peak_mebibytes": peak, "fill": manifest["fill"]}


def measure_decontamination(args: Args, root: Path) -> dict[str, float]:
    import numpy as np
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.text import ngrams, simplify_text

    from llm_foundry.tools.benchmarks import stock

    (root / "hashes").mkdir()
    step = NGramsDecontFilter(str(root / "hashes"), NGramsDecontConfig(n_grams=13))
    texts = [text for row in read_rows(args.against) for text in row.values() if isinstance(text, str)]
    runs = (run for text in texts for run in ngrams(step.tokenizer.word_tokenize(simplify_text(text)), 13))
    np.array([step.hash_func(" ".join(run)) for run in runs], "<u8").tofile(root / "hashes/benchmark.index.hashes")

    def ours(turn: int) -> None:
        words = ["--input", *args.input, "--against", args.against, "--workers", 1]
        Script("data/tokenization/decontaminate.py").run(*words, "--output", root / "clean")

    peer, own = time_in_turns(
        lambda _: stock.run(root, *stock.make_readers(args.input), step, JsonlWriter(str(root / "kept"))), ours, turns=1
    )
    megabytes = sum(len(row["text"].encode()) for row in read_rows(*args.input)) / 1e6
    return {"datatrove_mb_per_second": megabytes / peer, "our_mb_per_second": megabytes / own, "ratio": peer / own}


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    if not (args.against or args.only_encoding):
        raise UserError("Give --against or --only-encoding.")
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1")  # threads that wait would count as CPU time
    with tempfile.TemporaryDirectory() as root:
        others = [] if args.only_encoding else [measure_packing, measure_decontamination, measure_packing_at_scale]
        measures = [measure_encoding, *others]
        report = {measure.__name__.removeprefix("measure_"): measure(args, Path(root)) for measure in measures}
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
