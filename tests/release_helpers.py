"""Tiny commands for every script that has a fingerprint, and the outputs that the released commit makes with them.

python tests/release_helpers.py   # makes tests/release/ again, after a change to the commands or their inputs

This file imports nothing from the project at its top, since it also runs under the released code.
"""

import asyncio
import getpass
import gzip
import io
import itertools
import json
import os
import random
import re
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from fake_openai import MODEL, FakeServer, echo
from helpers import ROOT, WORDS, call, documents, prose, write
from web_helpers import CRAWL, LID_MODEL, THRESHOLDS, crawl_files, html, natural, page, unreliable, warc_record

RELEASE = "4944fd1"
ARCHIVE, FINGERPRINTS = ROOT / "tests/release/outputs.tar.xz", ROOT / "tests/release/fingerprints.json"

PAGES = "--language en --lid-model lid.ftz --no-url-filter"
CRAWLING = f"--crawl {CRAWL} --server {{crawl}}"
MINHASH = "data/filters/minhash --language en --buckets 3"
SERVED = f"--model {MODEL} --endpoint {{endpoint}}"
PRETRAIN = "distributed/train --datasets packed --validation packed-validation --checkpoint {output}-checkpoints"
TUNE = "--model sft --config tune.json"
# Each output's name, with its command. All before `&&` only lead up to it. Later commands read earlier outputs.
COMMANDS = {
    "tok": "tokenizer/train_bpe --input raw chats.jsonl --vocab-size 320",
    "example": "tools/example_text --characters 1",
    "archives": f"data/cc/download {CRAWLING}",
    "archives-by-language": f"data/cc/download {CRAWLING} --language en",
    "pages": f"data/cc/extract --input archives {PAGES} --blocklist blocked.txt",
    "corpus": f"data/cc/fineweb2 --input archives-by-language {PAGES} --thresholds lenient.json --tokenizer tok",
    "crawled": f"data/cc/fineweb2 {CRAWLING} {PAGES} --thresholds lenient.json --cycle 2",
    "english": "data/filters/language --input pages --language en --lid-model lid.ftz",
    "thresholds": "data/filters/calibrate --input scored.jsonl --language en",
    "clean": "data/filters/quality --input raw --language en --thresholds thresholds",
    "large": "data/formatting/convert --input large.jsonl",
    "unique": f"{MINHASH} --input clean",
    "unique-first": f"{MINHASH} --input raw/0.jsonl",
    "unique-against": f"{MINHASH} --input raw/1.jsonl raw/2.jsonl --against unique-first",
    "unique-appended": f"{MINHASH} --input raw/0.jsonl && {MINHASH} --input raw/0.jsonl raw/1.jsonl --append",
    "unique-of-unique": f"{MINHASH} --input unique",
    "conversations": "data/filters/conversations --input chats.jsonl --drop all",
    "table": "data/formatting/convert --input unique --format parquet",
    "shards": "data/formatting/convert --input raw --shard-size 4k",
    "by-score": "data/formatting/stratify --input scored.jsonl:0-10 --by score --parser add_uuid",
    "uncontaminated": "data/tokenization/decontaminate --input table --against held_out.jsonl",
    "pieces": "tokenizer/train_sentencepiece --input raw --vocab-size 340",
    "comparison": "tokenizer/compare --input held_out.jsonl --tokenizers tok pieces",
    "tokens": "data/tokenization/encode --input uncontaminated --tokenizer tok",
    "raw-tokens": "data/tokenization/encode --input raw --tokenizer tok",
    "chat-tokens": "data/tokenization/encode --input conversations --tokenizer tok",
    "split": "data/tokenization/split --input tokens --validation 2",
    "packed": "data/tokenization/pack --input split/train --seq-len 16",
    "packed-validation": "data/tokenization/pack --input split/validation --seq-len 16 --strategy concat --materialize",
    "rows.jsonl": "data/tokenization/export --input chat-tokens",
    "counts": "tools/count_tokens --input raw --tokenizer tok",
    "subset": "tools/subset --input packed --tokens 100",
    "model": f"{PRETRAIN} --config pretrain.json --tokenizer tok",
    "continued": f"{PRETRAIN} --config continue.json",
    "exported": "distributed/export --checkpoint model-checkpoints/step-00000002",
    "curves": "tools/summarize_run --input model",
    "classifier": "data/filters/train_classifier --input scored.jsonl --model model --max-length 8 --epochs 3",
    "annotated": "data/filters/run_classifier --input held_out.jsonl --model classifier",
    "sft": "alignment/sft --model model --config tune.json --input conversations",
    "sft-held-out": "alignment/sft --model model --config tune.json --input chats.jsonl --holdout 0.3",
    "dpo": f"alignment/dpo {TUNE} --input pairs.jsonl",
    "reward": f"alignment/reward {TUNE} --input pairs.jsonl",
    "grpo": f"alignment/grpo {TUNE} --input prompts.jsonl --reward letters.py --set training.num_generations=2 "
    "training.max_completion_length=3",
    "gym": "alignment/gym/generate --language en --count 2 --task addition --difficulty 1",
    "gym-all": "alignment/gym/generate --language en --count 80 --difficulty 1",
    "graded": "alignment/gym/score --input gym --completion-key solution",
    "graded-all": "alignment/gym/score --input gym-all --completion-key solution",
    "assessed": "alignment/gym/assess --input gym --model sft --max-new-tokens 2",
    "generated": f"synthetic/generate --input prompts.jsonl --text-key prompt {SERVED} --concurrency 1",
    "revised": f"synthetic/constitutional --input prompts.jsonl --text-key prompt {SERVED} --constitution rules.md",
    "traces": f"synthetic/agents/record --input tasks.jsonl {SERVED} --tools none",
    "merged": "merge/combine --models model model-checkpoints/step-00000002",
    "transplanted": "merge/transplant --model model --tokenizer pieces",
    "reset": "tools/reset_weights --model model",
    "resized": "tools/resize_embeddings --model model --pad-to-multiple-of 128",
    "replies.json": "tools/try_model --model sft --prompt Why? --max-new-tokens 2",
    "scores": "evals/run --model model model-checkpoints/step-00000002 --benchmarks quiz.csv",
    "ranking": "evals/report --input scores",
    "recipe": "tools/run recipe.json",
    "report": "tools/report --input recipe",
}

# The runs that are also stored half done, as NAME-unfinished. Each stops after this many units, steps or replies.
KILLED = {"clean": 2, "raw-tokens": 2, "unique": 8, "crawled": 21}
STOPPED = {"model": 2, "continued": 2, "sft": 2, "dpo": 2, "generated": 3}
UNFINISHED = KILLED | STOPPED


def crawl():
    """The last archive repeats a page of the first."""
    short = warc_record("short", html(natural("en", "short", 3)))
    return crawl_files(
        [[("eng", page("en", n % 2)), ("por", page("pt", n)), ("eng", short)][: 3 - n] for n in range(3)]
    )


def write_inputs():
    for part in range(3):
        write(Path(f"raw/{part}.jsonl"), [*documents(3, str(part), 6), *documents(1, "again", 6), {"text": "Short."}])
    write(Path("scored.jsonl"), [row | {"score": 1 + n % 5} for n, row in enumerate(documents(50, sentences=6))])
    write(Path("held_out.jsonl"), [*documents(1, "0", 6), {"text": prose("other", 1)}])
    turns = [({"role": "user", "content": f"{word}?"}, {"role": "assistant", "content": "So."}) for word in WORDS[:8]]
    write(Path("chats.jsonl"), [{"messages": messages} for messages in turns])
    write(Path("pairs.jsonl"), [{"prompt": f"{word}?", "chosen": "The end", "rejected": word} for word in WORDS[:8]])
    write(Path("prompts.jsonl"), [{"prompt": f"What is {number}?"} for number in range(6)])
    write(Path("tasks.jsonl"), [{"prompt": "<code>final_answer(6 * 7)</code>", "ground_truth": 42}])
    write(Path("quiz.csv"), b"question,A,B,answer\n" + b"".join(b"Is it %d?,yes,no,A\n" % n for n in range(3)))
    write(Path("letters.py"), b"def reward(row, completion):\n    return sum(map(completion.count, 'aeiou')) / 10\n")
    write(Path("rules.md"), b"Be brief.\n")
    write(Path("blocked.txt"), b"blocked.example\n")
    training = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 1e-3, "logging_steps": 1}
    training["use_cpu"] = True
    model = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model |= {"num_attention_heads": 2, "max_position_embeddings": 256, "tie_word_embeddings": True}
    rows = {"script": "pack", "flags": {"input": "${tokens}", "seq_len": 16}}
    tokens = {"script": "encode", "flags": {"input": "held_out.jsonl", "tokenizer": "tok"}}
    configs = {
        "pretrain": {"model": model, "training": training | {"save_steps": 2, "warmup_steps": 1}},
        "continue": {"model": {"name_or_path": "model"}, "training": training | {"warmup_steps": 1}},
        "lenient": THRESHOLDS,
        "tune": {"training": training},
        "recipe": {"steps": {"tokens": tokens, "rows": rows}},
    }
    for name, config in configs.items():
        write(Path(f"{name}.json"), json.dumps(config).encode())


def write_unstored_inputs(folder):
    """They are too large for the archive. The text is above 4 MiB, where a file's identity comes from samples."""
    rng = random.Random(0)
    lines = (b'{"text": "Row %d.", "id": "%d"}%s\n' % (n, n, bytes(rng.choices(b" \t", k=999)) * 500) for n in range(9))
    return [write(folder / "large.jsonl", b"".join(lines)), write(folder / "lid.ftz", LID_MODEL.read_bytes())]


class Commands:
    """Runs the table's commands in this process and the working folder."""

    def __init__(self, crawl, server):
        self.places, self.server = {"crawl": crawl, "endpoint": server.flags["endpoint"]}, server

    def call(self, name, output=None, last_only=False):
        """Return the last command's exit code, and what it printed."""
        output, (*first, last) = output or name, COMMANDS[name].split(" && ")
        for line in [] if last_only else first:
            self.run_line(f"{line} --output {output}", output)
        return self.call_line(f"{last} --output {output}", output)

    def call_line(self, line, output=None):
        script, *words = shlex.split(line.format(output=output, **self.places))
        is_parallel = script in ("alignment/gym/score", "tools/count_tokens")
        with patch.dict(os.environ, HF_HUB_OFFLINE="0" if "--crawl" in words else "1"):  # the crawl is on loopback
            return call(script, *words, workers=1 if is_parallel or script.startswith("data/") else None)

    def run_line(self, line, output=None):
        code, printed = self.call_line(line, output)
        assert code == 0, printed
        return printed

    def run(self, name, output=None):
        code, printed = self.call(name, output)
        assert code == 0, f"{name}: {printed}"
        return printed


@contextmanager
def commands_in(folder):
    with chdir(folder), unreliable(crawl(), lambda path: None) as (address, _), FakeServer() as server:
        yield Commands(address, server)


def script_of(name):
    return f"{COMMANDS[name].split()[0]}.py"


def manifest_path(output):
    """A recipe is known by its last step."""
    if output.is_file():
        return output.with_name(f".{output.name}.manifest.json")
    return output / ("rows/manifest.json" if (output / ".recipe").exists() else "manifest.json")


def fingerprints(folder):
    return {name: json.loads(manifest_path(folder / name).read_bytes())["fingerprint"] for name in COMMANDS}


# Under the released code


@contextmanager
def _interrupted(name, server):
    from llm_foundry.shared.folder import Folder
    from llm_foundry.shared.stopping import StopRequest

    count, mark_done = itertools.count(1), Folder.mark_done

    def mark_and_die(*arguments):
        mark_done(*arguments)
        if next(count) == KILLED[name]:
            raise KeyboardInterrupt

    async def answer_and_signal(body):
        if next(count) == STOPPED[name]:
            os.kill(os.getpid(), signal.SIGUSR1)
            await asyncio.sleep(2)  # so that it is noticed before the next request
        return echo(body)

    if name in KILLED:
        change = patch.object(Folder, "mark_done", mark_and_die)
    elif script_of(name).startswith("synthetic/"):
        change = patch.object(server, "answer", answer_and_signal)
    else:
        change = patch.object(StopRequest, "reason", lambda *_: "a signal" if next(count) >= STOPPED[name] else None)
    with change:
        yield


def _make_outputs(code, folder):
    runpy.run_path(str(code / "shared/checkout.py"))
    with commands_in(folder) as commands:
        write_inputs()
        for name in COMMANDS:
            assert "Every document was rejected" not in commands.run(name), name
        for name in UNFINISHED:
            with _interrupted(name, commands.server):
                _, printed = commands.call(name, f"{name}-unfinished")
            assert Path(f"{name}-unfinished/.foundry/job.json").exists(), printed
            assert not Path(f"{name}-unfinished/manifest.json").exists(), printed
    assert sys.modules["llm_foundry.shared.stage"].__file__.startswith(str(code))


def make_outputs(folder):
    """Run all commands with the released commit, which must be in this checkout's history."""
    with tempfile.TemporaryDirectory() as scratch:
        code = Path(scratch).resolve() / "code"
        source = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(source)) as archive:
            archive.extractall(code, filter="data")
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "LLM_FOUNDRY_"))}
        own |= {"LLM_FOUNDRY_CACHE": f"{scratch}/cache", "LLM_FOUNDRY_PERSONAL": os.devnull, "SLURM_CONF": os.devnull}
        own |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "DISABLE_MULTIPROC": "1"}
        write_unstored_inputs(folder)
        subprocess.run([sys.executable, __file__, code, folder], env=own, check=True)


# The archive


def unpack_outputs(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    write_unstored_inputs(folder)


def _store_outputs(folder):
    """Logs are emptied and the working folder is renamed, since they would describe the machine that ran this."""
    places = (f"{tempfile.gettempdir()}/", f"{Path.home()}/", ROOT, sys.prefix)
    names = [rf"(?<![\w:]){name}\b" for name in (socket.gethostname(), getpass.getuser())]  # but not CSS's :root
    private = re.compile("|".join([*(re.escape(str(place)) for place in places), *names]))
    unstored = write_unstored_inputs(folder)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:xz") as archive:
        for path in sorted(set(folder.rglob("*")) - set(unstored), key=lambda path: (path.name, path)):
            name = path.relative_to(folder).as_posix()
            if private.search(name):  # a log that is named after its host
                continue
            member = tarfile.TarInfo(name)
            if path.is_dir():
                member.type, member.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(member)
                continue
            # Of the same length, which keeps pickles and recorded sizes valid.
            content = path.read_bytes().replace(bytes(folder), b"/release".ljust(len(bytes(folder)), b"_"))
            content = b"" if path.suffix == ".log" else content
            if path.suffix not in (".png", ".safetensors", ".ds", ".npy"):  # numbers spell short names by chance
                text = gzip.decompress(content) if path.suffix == ".gz" else content
                assert not private.search(text.decode(errors="ignore")), name
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    write(ARCHIVE, packed.getvalue())
    pinned = {name: {"command": COMMANDS[name], "fingerprint": found} for name, found in fingerprints(folder).items()}
    FINGERPRINTS.write_text(json.dumps({"commit": RELEASE, "outputs": pinned}, indent=2) + "\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        _make_outputs(*map(Path, sys.argv[1:]))
    else:
        with tempfile.TemporaryDirectory() as place:
            make_outputs(Path(place).resolve())
            _store_outputs(Path(place).resolve())
