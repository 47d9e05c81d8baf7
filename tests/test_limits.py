"""Input past the documented limits is refused, by a process whose memory is capped."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from test_inputs import read, zstd

from llm_foundry.shared.inputs import columnar
from llm_foundry.shared.utils.config import read_config
from llm_foundry.shared.utils.errors import UserError

from helpers import ROOT, main, write

CAPPED = """
import json, resource, runpy, sys, time
from pathlib import Path
import psutil
runpy.run_path("shared/checkout.py")
from llm_foundry.shared.utils.config import read_config
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.inputs import discovery, records, units

def read(path):
    if path.name.startswith("config"):
        return read_config(path)
    split = "paragraph" if path.name.startswith("paragraph") else "file"
    options = InputOptions([str(path)], split_text=split, pdf=".pdf" in path.name)
    (unit,) = units.plan_units(discovery.discover_inputs(options), options)
    return f"{sum(1 for _ in records.read_records(unit, options, None))} records"

read(Path(sys.argv[1]))  # the libraries reserve their address space
cap = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in map(Path, sys.argv[2:]):
    started = time.process_time()
    try:
        outcome = read(path)
    except FoundryError as error:
        outcome = error
    print(json.dumps([path.name, str(outcome)[:500]]))
    print(f"{path.name}: {time.process_time() - started:.1f} s", file=sys.stderr)
"""
LONG, LINES, DEEP, ALIASES = "limit of 67,108,864 characters", "limit of 1,048,576 lines", "nested", "aliases written"


def bomb(start, filling, pack=gzip.compress):
    """It unpacks to 4 GiB."""
    return lambda: pack(start) + pack(filling * ((1 << 20) // len(filling))) * 4096


def laughs(first, shape):
    levels = (f"a{n + 1}: &a{n + 1} " + shape.format(", ".join([f"*a{n}"] * 9)) for n in range(12))
    return lambda: "\n".join([f"a0: &a0 {first}", *levels]).encode()


def columns(save, column, **options):
    def content():
        save(pyarrow.table({"text": column()}), sink := pyarrow.BufferOutputStream(), compression="zstd", **options)
        return sink.getvalue().to_pybytes()

    return content


def repeated():
    return pyarrow.DictionaryArray.from_arrays([0] * 300, ["a" * (6 << 20)])


def uneven():
    """The average row is small, so nothing that the file states gives the last one away."""
    return [*["a"] * 10_000, "a" * (1200 << 20)]


PARQUET, FEATHER = pyarrow.parquet.write_table, pyarrow.feather.write_feather
QUICK = {
    "line.jsonl.gz": (bomb(b'{"text": "', b"a"), LONG),
    "lines.txt.zst": (bomb(b"a", b"ab\n", zstd), LONG),
    "quote.csv.gz": (bomb(b'text\n"', b"ab\n"), LINES),
    "deep.jsonl": (lambda: b'{"text": ' + b"[" * 1_000_000 + b"\n", DEEP),
    "deep.json": (lambda: b'[{"text": ' + b"[" * 1_000_000, DEEP),
    "config.yaml.gz": (bomb(b"a: ", b"a"), "larger than 16 MiB"),
    "config-aliases.yaml": (laughs("[x]", "[{}]"), ALIASES),
    "config-merges.yaml": (laughs("{x: 1}", "{{<<: [{}]}}"), ALIASES),
    "config-loop.yaml": (lambda: b"a: &a [*a]", DEEP),
    "config-deep.yaml": (lambda: b"a: " + b"[" * 101 + b"]" * 101, DEEP),
    "config-deep.json": (lambda: b"[" * 1_000_000, DEEP),
    "config-deep.toml": (lambda: b"a = " + b"[" * 1_000_000, DEEP),
    "config-key.toml": (lambda: b"a." * 1_000_000 + b"a = 1", DEEP),
}
SLOW = {
    "emoji.jsonl.xz": (bomb(b'{"text": "', "🙂".encode(), lzma.compress), LONG),
    "line.jsonl.bz2": (bomb(b'{"text": "', b"a", bz2.compress), LONG),
    "array.json.gz": (bomb(b'[{"text": "', b"a"), LONG),
    "paragraph.txt.gz": (bomb(b"a", b"ab\n"), LINES),
    "cells.csv.gz": (bomb(b"text\n", b'"' + b"a" * 1000 + b'\n",'), LONG),
    "header.csv.gz": (bomb(b"text", b",a"), LONG),
    "legacy.txt.gz": (bomb(b"a", b"caf\xe9 "), LONG),
    "a.pdf.gz": (bomb(b"%PDF", b"a"), "limit of 256 MiB"),
    "values.json.gz": (bomb(b'[{"text": [', b"[],"), "does not fit in memory"),
    "huge.parquet": (columns(PARQUET, lambda: ["a" * (600 << 20)]), LONG),
    "long.parquet": (columns(PARQUET, lambda: ["a", "a" * (65 << 20)]), LONG),
    "long.arrow": (columns(FEATHER, lambda: ["a", "a" * (65 << 20)]), LONG),
    "uneven.parquet": (columns(PARQUET, uneven), "does not fit in memory"),
    "uneven.arrow": (columns(FEATHER, uneven), "does not fit in memory"),
    "repeated.parquet": (columns(PARQUET, repeated, store_schema=False), "300 records"),
    "repeated.arrow": (columns(FEATHER, repeated), "300 records"),
    "config-very-deep.yaml": (lambda: b"a: " + b"[" * 1_000_000, DEEP),
}


@pytest.mark.parametrize("cases", [QUICK, pytest.param(SLOW, marks=pytest.mark.full)], ids=["quick", "slow"])
def test_each_format_is_refused_or_streamed_within_a_gibibyte(tmp_path, cases):
    paths = [write(tmp_path / "first.parquet", columns(PARQUET, lambda: ["a"])())]
    paths += [write(tmp_path / name, content()) for name, (content, _) in cases.items()]
    result = subprocess.run([sys.executable, "-c", CAPPED, *paths], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    outcomes = dict(map(json.loads, result.stdout.splitlines()))
    assert {name: outcomes.get(name) for name, (_, due) in cases.items() if due not in outcomes.get(name, "")} == {}


def test_aliases_and_nesting_within_the_limits_are_read(tmp_path):
    merged = read_config(write(tmp_path / "a.yaml", b"a: &a {x: 1}\nb: {<<: *a, y: 2}"))
    assert merged == {"a": {"x": 1}, "b": {"x": 1, "y": 2}}
    assert read_config(write(tmp_path / "a.toml", b"a." * 99 + b"a = 1"))


@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.string_view()], ids=str)
def test_the_limit_is_for_a_row_and_not_for_its_batch(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(columnar, "MAX_RECORD_CHARS", 100)
    path = write(tmp_path / "a.arrow", columns(FEATHER, lambda: pyarrow.array(["é" * 100] * 300, kind))())
    assert [text for _, text, _ in read(path)] == ["é" * 100] * 300
    with pytest.raises(UserError, match="longer than the limit"):
        read(write(path, columns(FEATHER, lambda: pyarrow.array(["a", "a" * 101], kind))()))


if __name__ == "__main__":
    main(__file__)
