"""Text on a stand-in for the Hub and for Common Crawl, and a check that a chain of commands reads what it wrote."""

import json
import os
import random
from pathlib import Path

from llm_foundry.shared.inputs.slices import parse_slice

from helpers import ROOT, WORDS, write
from web_helpers import LID_MODEL, THRESHOLDS, crawl_files, fineweb2_files, html, natural, page, warc_record

READ = ("input", "against", "tokenizer", "datasets", "dataset", "validation", "model", "models", "benchmarks", "config")
PAGES = 160


def values_of(args, names):
    values = [getattr(args, name, None) for name in names]
    return [str(item) for value in values if value for item in (value if isinstance(value, list) else [value])]


def assert_chained(calls, root):
    """Whatever a call reads below the run's folder, an earlier one wrote. Any other file ships."""
    written = []
    for script, args in calls:
        for value in values_of(args, READ):
            path = Path(parse_slice(value.rpartition("=")[2])[0])
            if script.name == "tools/report.py" and any(path in output.parents for output in written):
                continue
            if path.is_relative_to(root):
                halves = [output / half for output in written for half in ("train", "validation")]
                assert path in written or (path in halves and path.parent.name == "split"), (script.name, value)
            elif "/" in value:
                assert (ROOT / path).is_file(), (script.name, value)
        written += map(Path, values_of(args, ["output"]))
    assert len(set(written)) == len(written) > 3


def german_text(seed):
    """Made-up place names keep the pages apart, and give the tokenizer enough to learn."""
    rng = random.Random(f"places/{seed}")
    ending = " in {} bei {}."
    lines = [
        line[:-1] + ending.format(*map(str.title, rng.sample(WORDS, 2))) for line in natural("de", seed, 20).split("\n")
    ]
    return "\n".join(lines)


def publish(hub):
    """Returns the environment in which other processes find it."""
    files = fineweb2_files("deu_Latn", [german_text(seed) for seed in range(PAGES)])
    hub.add("HuggingFaceFW/fineweb-2", files, "dataset", private=False)
    return {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1"}


def make_crawl():
    """A crawl's files, with 10 German pages that FineWeb-2 lacks. The pipeline's other downloads are in the cache."""
    folder = Path(os.environ["LLM_FOUNDRY_CACHE"])
    write(folder / "models/lid.176.bin", LID_MODEL.read_bytes())
    thresholds = THRESHOLDS | {"stopwords": ["in", "dem", "der", "und"]}
    write(folder / "fineweb-2-d0defb2/deu_Latn.yml", json.dumps(thresholds).encode())
    pages = [("deu", warc_record(f"de-{seed}", html(german_text(seed)))) for seed in range(PAGES - 10, PAGES + 10)]
    pages += [("eng", page("en", seed)) for seed in range(10)]
    return crawl_files([pages[::2], pages[1::2]])
