"""The examples in the scripts' --help, and small things of every name that they use."""

import gzip
import json
import os
import random
import re
import shlex
import shutil
from contextlib import chdir, contextmanager
from pathlib import Path

import pyarrow
import pyarrow.parquet
from test_converting import pdf

from llm_foundry.shared.dispatcher import DOMAINS
from llm_foundry.tools.pipeline.scripts import Script

from alignment_helpers import DPO, REWARD, SFT, chats, pairs, turns
from fake_hub import fake_hub
from helpers import BPE, ENCODE, PACK, ROOT, SPLIT, TRAIN, documents, records, run, snapshot, write
from training_helpers import LLAMA, tiny_backbone
from web_helpers import CRAWL, LID_MODEL, THRESHOLDS, crawl_files, fineweb2_files, html, natural, page, warc_record

LETTERS = {"bn": "কখগচজতদনপবমরলস", "hi": "कखगचजतदनपबमरलस"}
VOWELS = {"bn": "ািুেো", "hi": "ािुेो"}
TWO_STEPS = "training.max_steps=2"


def examples_of(script):
    """The lines of --help that are commands."""
    lines = Script(script).parser().description.replace("\\\n", " ").splitlines()
    return [line.strip() for line in lines if re.match(r"\s*(source <\(|python |torchrun |bash |sbatch )", line)]


def words_in(example):
    return shlex.split(example.removeprefix("source <(").removesuffix(")"), comments=True)


def indic(language, seed):
    """Made-up words of the language's script, of which a few are common."""
    rng = random.Random(f"{language}/{seed}")

    def word(syllables):
        return "".join(rng.choice(LETTERS[language]) + rng.choice(VOWELS[language]) for _ in range(syllables))

    common = [letter + VOWELS[language][0] for letter in LETTERS[language][:4]]
    sentences = (" ".join(rng.choice([word(2), word(3), rng.choice(common)]) for _ in range(12)) for _ in range(10))
    return "।\n".join(sentences) + "।"


def texts(language, count=60):
    make = indic if language in LETTERS else natural
    return [{"id": f"{language}-{seed}", "text": make(language, seed)} for seed in range(count)]


def crawl():
    pages = [("por", page("pt", seed)) for seed in range(6)]
    pages += [("ben", warc_record(f"bn-{seed}", html(indic("bn", seed)))) for seed in range(2)]
    wet = f"crawl-data/{CRAWL}/segments/1/wet/part-0.warc.wet.gz"
    files = {wet: b"".join(warc_record(f"w{n}", natural("pt", n), kind="conversion") for n in range(3))}
    files[f"crawl-data/{CRAWL}/wet.paths.gz"] = gzip.compress(wet.encode())
    return crawl_files([pages[::2], pages[1::2]]) | files


def fill_cache():
    """Put there what scripts would download from other hosts than the Hub."""
    folder = Path(os.environ["LLM_FOUNDRY_CACHE"])
    write(folder / "models/lid.176.bin", LID_MODEL.read_bytes())
    for code in ("por_Latn", "hin_Deva", "ben_Beng"):
        write(folder / f"fineweb-2-d0defb2/{code}.yml", json.dumps(THRESHOLDS).encode())


def _write_files():
    portuguese, english = texts("pt"), documents(60)
    scored = [row | {"score": 1 + n % 5, "int_score": 1 + n % 5} for n, row in enumerate(english)]
    thoughts = [{"messages": turns("Why?", "<think>It is plain.</think>So.")}]
    folders = {"raw": [*portuguese, *english, *texts("bn")], "scored": scored, "wikipedia": texts("bn", 200)}
    folders |= {"hindi": texts("hi"), "thai": [{"text": "เราชอบเรียนภาษาไทย"}], "english": english}
    folders |= dict.fromkeys(("clean", "unique", "my-texts", "corpus", "web"), portuguese) | {"texts": portuguese[:3]}
    folders |= {"unique-2024": portuguese[:40], "unique-2025": portuguese[20:]}
    folders |= {"portuguese": texts("pt", 200), "spanish": texts("es", 200)}
    folders["unique"] = [row | {"minhash_cluster_size": 1 + n % 3} for n, row in enumerate(portuguese)]
    folders["fineweb2"] = [row | {"url": "https://example.com.br/"} for row in portuguese]
    for name, rows in (folders | {"chats": chats(16)}).items():
        write(Path(name, "a.jsonl"), rows)
    files = {"books": english, "held_out": english[:3], "chats": [*chats(120), *thoughts], "pairs": pairs(120)}
    files |= {
        "replay": chats(20),
        "my-test": english[:3],
        "prompts": [{"prompt": f"What is {n} + 1?"} for n in range(8)],
    }
    files |= {"tasks": [{"prompt": "<code>final_answer(6 * 7)</code>", "ground_truth": 42}]}
    files["prompts"] = [row | {"id": number} for number, row in enumerate(files["prompts"])]
    for name, rows in files.items():
        write(Path(f"{name}.jsonl"), rows)
    for name in ("new", "old"):
        write(Path(f"{name}-replies/a.jsonl"), [{"id": number, "text": f"It is {name}."} for number in range(8)])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(portuguese), "raw/b.parquet")
    write(Path("texts.csv"), b"body\nOne text.\nAnother.\n")
    write(Path("quiz.csv"), b"question,A,B,answer\n" + b"".join(b"Is it %d?,yes,no,A\n" % n for n in range(8)))
    write(Path("prompts.txt"), b"The first\nThe second\n")
    write(Path("por_Latn.yml"), json.dumps(THRESHOLDS).encode())
    write(Path("llama/config.json"), json.dumps(LLAMA | {"max_position_embeddings": 32}).encode())
    write(Path("specifications.yaml"), b"path_to_model_config: llama\ntotal_batch_size: 4096\nmicro_batch_size: 2\n")
    write(Path("mine.py"), b"def brevity(row, completion):\n    return -len(completion)\n")
    write(Path("warc/a.warc.gz"), b"".join(page("pt", seed) for seed in range(4)))
    write(Path("robots/example.org.txt"), b"User-agent: GPTBot\nDisallow: /\n")
    pdf(Path("papers/a.pdf"), ["A paper about rivers."])


def _train():
    run(BPE, input=["unique", "english", "chats.jsonl"], output="tok", vocab_size=400)
    run(ENCODE, input="unique", output="tokens", tokenizer="tok")
    run("data/tokenization/export", input="tokens", output="rows.parquet")
    run(SPLIT, input="tokens", output="split", validation=6)
    parts = {"train": "train", "validation": "validation", "news": "validation:0-50", "books": "validation:50-100"}
    for name, part in parts.items():
        run(PACK, input=f"split/{part}", output=f"packed/{name}", seq_len=16)
    steps = {"per_device_train_batch_size": 1, "max_steps": 500, "save_steps": 125, "warmup_steps": 5}
    steps["save_total_limit"] = 4
    config = {"model": LLAMA | {"max_position_embeddings": 8192}, "training": steps}
    config = write(Path("small.json"), json.dumps(config).encode())
    run(TRAIN, config=config, tokenizer="tok", datasets="packed/train", checkpoint="checkpoints", output="model")
    run(SFT, model="model", input="chats.jsonl", output="assistant", set=TWO_STEPS)
    run(DPO, model="assistant", input="pairs.jsonl", output="instruct", set=TWO_STEPS)
    run(REWARD, model="assistant", input="pairs.jsonl", output="judge", set=TWO_STEPS)
    for name in ("base", "adamw", "muon", "portuguese-model"):
        shutil.copytree("model", name)
    for name, model in (("maths", "assistant"), ("chat", "instruct")):
        shutil.copytree(model, name)
    tiny_backbone("bert", Path(), Path())
    write(Path("good.jsonl"), documents(30, "good"))
    run("data/filters/train_classifier", input="scored", model="backbone", output="classifier", epochs=1, max_length=8)
    for name in ("tasks", "gym/test"):
        run("alignment/gym/generate", language="pt", count=8, task="addition", output=name)
    write(Path("answered.jsonl"), [row | {"completion": "7"} for row in records(Path("tasks"))])
    held_out = write(Path("held_out_pt.jsonl"), [row | {"language": "pt"} for row in texts("pt")[:3]])
    models = ["checkpoints", "base", "adapted=assistant", *(f"run-{name}=checkpoints" for name in "abc")]
    run("evals/run", model=models, benchmarks=["quiz.csv", held_out], output="scores")
    run("data/formatting/convert", input="unique", output="shards", format="parquet")
    run("data/formatting/convert", input="unique", output="runs/first/unique")
    run(ENCODE, input="runs/first/unique", output="runs/first/tokens", tokenizer="tok")
    run(SFT, model="model", input="chats.jsonl", output="runs/first/sft", set=TWO_STEPS)


def build_workshop(folder):
    """Fill a folder with all of the examples' inputs."""
    with chdir(folder):
        _write_files()
        _train()
    for name in (*DOMAINS, "README.md", "LICENSE"):
        (folder / name).symlink_to(ROOT / name)


@contextmanager
def stocked_hub(workshop, cache):
    """A Hub on loopback that has a small model or data set of each name."""

    def files(name):
        found = snapshot(workshop / name).items()
        return {name: content for name, content in found if "/" not in name and name != "manifest.json"}

    with fake_hub(cache) as hub:
        smol = "HuggingFaceTB/SmolLM2-135M"
        for name in ("OWNER/NAME", "Qwen/Qwen3-32B", smol, f"{smol}-Instruct", "openai-community/gpt2"):
            hub.add(name, files("assistant"), private=False).commit("REVISION", files("model"))
        hub.add("FacebookAI/xlm-roberta-base", files("backbone"), private=False)
        hub.add("cis-lmu/glotlid", {"model_v3.bin": LID_MODEL.read_bytes()}, private=False)
        subsets = fineweb2_files("por_Latn", [natural("pt", 0)], 1) | fineweb2_files("ben_Beng", ["আকাশ নীল।"], 1)
        hub.add("HuggingFaceFW/fineweb-2", subsets, "dataset", private=False)
        yield hub
