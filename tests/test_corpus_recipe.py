"""corpus.toml, from two sources to a selected corpus with its page and its card."""

import random
import shutil

import datasets

from llm_foundry.tools.hub.selection import UploadSelection

from helpers import ROOT, documents, ids, main, manifest, records, run, write
from web_helpers import LID_MODEL, natural

NOTICE = "This website uses cookies so that we can give you the best experience."
BLOCKS = b"""from datatrove.pipeline.filters import LambdaFilter
pipeline = [LambdaFilter(lambda document: document.id != "web-7")]
"""


def test_each_step_takes_its_part_and_the_card_has_the_sources(tmp_path):
    texts = [row["text"] for row in documents(130, sentences=12)]
    wiki = [{"id": f"wiki-{n}", "text": text} for n, text in enumerate(texts[:20])]
    web = [{"id": f"web-{n}", "text": f"{text}\n{NOTICE}"} for n, text in enumerate(texts[20:81])]
    web += [wiki[0] | {"id": "copy"}, {"id": "near", "text": f"{texts[0]} More."}, {"id": "short", "text": "Home."}]
    good = [{"text": text.replace("e", "é")} for text in texts[81:]]
    given = [f"input={write(tmp_path / 'wiki.jsonl', wiki)}", f"input={write(tmp_path / 'web.jsonl', web)}"]
    given += [f"positives={write(tmp_path / 'good.jsonl', good)}", "language=en", "identify=false"]
    given += [f"blocks={write(tmp_path / 'own.py', BLOCKS)}"]
    run("tools/run", ROOT / "tools/recipes/corpus.toml", output=(out := tmp_path / "out"), set=given)

    lost = {step: ids(records(out / step, "rejected")) for step in ("distinct", "unique", "clean", "filtered")}
    assert lost == {"distinct": ["copy"], "unique": ["near"], "clean": ["short"], "filtered": ["web-7"]}
    kept = records(out / "filtered")
    assert [row["id"] for row in kept if NOTICE in row["text"]] == ["web-0"]
    assert (kept[0]["metadata"]["minhash_cluster_size"], kept[0]["metadata"]["source"]) == (3, "wiki")
    assert (len(kept), manifest(out / "best")["counts"]["written"]) == (80, 40)
    composition = (out / "report/dataset-card.md").read_text().partition("Composition")[2]
    assert "wiki" in composition and "web" in composition


def test_the_checks_run_before_the_card_which_names_them_and_opens_in_datasets(tmp_path):
    words = natural("en", 0, 40).replace(".", "").split()
    texts = [" ".join(random.Random(number).sample(words, 80)) + " to be with." for number in range(6)]
    texts[4] += f"\n{NOTICE}"
    books = [{"id": f"book-{n}", "text": text, "author": "Ann"} for n, text in enumerate(texts[:2])]
    names = ["kept", "opted-out", "tested", "listed", "foreign"]
    pages = zip(names, [*texts[2:], natural("pt", 0)], strict=True)
    web = [{"id": name, "text": text, "url": f"https://{name}.org/1"} for name, text in pages]
    write(tmp_path / "books/scan.djvu", b"")
    write(tmp_path / "books/all.jsonl", books)
    write(tmp_path / "robots/opted-out.org/robots.txt", b"User-agent: GPTBot\nDisallow: /\n")
    given = {"lid_model": LID_MODEL, "language": "en", "robots": tmp_path / "robots", "passages": "false"}
    given["test_sets"] = write(tmp_path / "exam.jsonl", [{"question": NOTICE}])
    given["takedown_urls"] = write(tmp_path / "list.txt", b"listed.org\nunknown.org\n")
    inputs = [f"input={tmp_path / 'books'}", f"input={write(tmp_path / 'web.jsonl', web)}"]
    settings = [*inputs, *(f"{name}={value}" for name, value in given.items())]
    run("tools/run", ROOT / "tools/recipes/corpus.toml", output=(out := tmp_path / "out"), set=settings)

    lost = [ids(records(out / step, "rejected")) for step in ("allowed", "decontaminated", "cleared", "identified")]
    assert lost == [[name] for name in names[1:]]
    card = shutil.copy(out / "report/dataset-card.md", out / "cleared/README.md").read_text()
    rows = ["| web | 5 | 1 | 20% |", "| books | 2 | 2 | 100% |", "| Language | identified |", "| Opt-outs | allowed |"]
    rows += ["| Benchmarks | decontaminated, against ", "| Takedown lists | cleared |", "did not read 1 other file"]
    assert [row for row in rows if row not in card] == []

    selection = UploadSelection()
    selection.add(out / "cleared")
    assert {name.split("/")[0] for name in selection.files} == {"data", "README.md"}
    for name, path in selection.files.items():
        write(tmp_path / "hub" / name, path.read_bytes())
    loaded = datasets.load_dataset(str(tmp_path / "hub"), split="train", cache_dir=str(tmp_path / "cache"))
    assert [(row["id"], row["metadata"].get("author")) for row in loaded] == [
        ("book-0", "Ann"),
        ("book-1", "Ann"),
        ("kept", None),
    ]


if __name__ == "__main__":
    main(__file__)
