"""import_tokens.py, export.py's Megatron format, and decontamination of token stores."""

import gzip
import lzma
import random
import shutil
import struct
from collections import Counter
from dataclasses import replace
from itertools import accumulate, chain, pairwise

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from llm_foundry.data.tokenization.imports import arrays, tables
from llm_foundry.data.tokenization.imports.chunks import ImportOptions, SpecialIds
from llm_foundry.data.tokenization.imports.listing import list_token_files
from llm_foundry.data.tokenization.imports.rows import ListColumn, split_rows
from llm_foundry.data.tokenization.stores import megatron
from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.shared.utils.errors import UserError

from helpers import (
    BPE,
    DECONTAMINATE,
    ENCODE,
    EXPORT,
    PACK,
    SPLIT,
    TRAIN,
    call,
    documents,
    jsonl,
    main,
    manifest,
    read_jsonl,
    records,
    refused,
    run,
    snapshot,
    write,
)
from training_helpers import flip_bit, metrics, run_flags

IMPORT = "data/tokenization/import_tokens"


def rows_of(store):
    dataset = open_dataset(str(store))
    return [{key: ids.tolist() for key, ids in dataset.arrays(row).items()} for row in range(len(dataset))]


def texts_of(prepared):
    return [row["text"] for path in sorted((prepared / "raw").iterdir()) for row in read_jsonl(path)]


class Corpus:
    """The prepared texts as transformers encodes them, and a writer for each format. Each returns its --input."""

    def __init__(self, prepared, folder):
        self.prepared, self.folder, self.tok, self.out = prepared, folder / "given", prepared / "tok", folder / "out"
        self.tokenizer = AutoTokenizer.from_pretrained(self.tok)
        self.eos, self.pad = self.tokenizer.eos_token_id, self.tokenizer.pad_token_id
        self.docs = [[*self.tokenizer.encode(text), self.eos] for text in texts_of(prepared)]
        self.flat, self.ends = list(chain(*self.docs)), list(accumulate(map(len, self.docs)))
        self.groups = [self.docs[first : first + 3] for first in range(0, len(self.docs), 3)]
        self.folder.mkdir()

    def run(self, given, **flags):
        return run(IMPORT, input=given, output=self.out, **{"tokenizer": self.tok} | flags)

    def refused(self, given, **flags):
        return refused(IMPORT, input=given, output=self.out, **{"tokenizer": self.tok} | flags)

    def table(self, name="a.parquet", **columns):
        pyarrow.parquet.write_table(pyarrow.table(columns), self.folder / name, row_group_size=25)
        return self.folder / name

    def parquet(self):
        import datasets

        datasets.Dataset.from_dict({"input_ids": self.docs, "labels": self.docs}).to_parquet(self.folder / "a.parquet")
        return self.folder

    def saved(self):
        import datasets

        rows = datasets.Dataset.from_dict({"input_ids": self.docs})
        datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(self.folder, num_shards={"train": 2})
        shutil.copy(self.folder / "train/data-00000-of-00002.arrow", self.folder / "train/cache-0.arrow")
        return self.folder

    def jsonl(self):
        return write(self.folder / "a.jsonl.gz", [{"input_ids": ids, "seq_lengths": len(ids)} for ids in self.docs])

    def xz(self):
        return write(self.folder / "a.jsonl.xz", lzma.compress(jsonl([{"input_ids": ids} for ids in self.docs])))

    def packed_and_padded(self):
        """As Polygl0t/llm-foundry packs: `seq_lengths` is the block's size, and only EOS parts the documents."""
        rows = [list(chain(*group)) for group in self.groups]
        size = max(map(len, rows))
        labels = [row + [-100] * (size - len(row)) for row in rows]
        padded = [row + [self.pad] * (size - len(row)) for row in rows]
        return self.table(input_ids=padded, labels=labels, seq_lengths=[size] * len(rows))

    def datatrove(self, **settings):
        from datatrove.data import Document
        from datatrove.pipeline.tokens import DocumentTokenizer

        settings = {"eos_token": self.tokenizer.eos_token, "shuffle_documents": False} | settings
        step = DocumentTokenizer(str(self.folder), str(self.tok / "tokenizer.json"), **settings)
        step.run(Document(text, "") for text in texts_of(self.prepared))
        return next(self.folder.glob("*.ds"))

    def datatroves_megatron(self):
        from datatrove.data import Document
        from datatrove.pipeline.tokens import MegatronDocumentTokenizer

        step = MegatronDocumentTokenizer(
            str(self.folder), "a", str(self.tok / "tokenizer.json"), self.tokenizer.eos_token
        )
        step.run(Document(text, "") for text in texts_of(self.prepared))
        return sorted(self.folder.iterdir())

    def megatron(self):
        """With int32, and two sentences in each document."""
        sizes = [size for ids in self.docs for size in (2, len(ids) - 2)]
        offsets, firsts = [4 * start for start in accumulate([0, *sizes[:-1]])], range(0, len(sizes) + 1, 2)
        layout = f"<QBQQ{len(sizes)}i{len(sizes)}q{len(firsts)}q"
        index = struct.pack(layout, 1, 4, len(sizes), len(firsts), *sizes, *offsets, *firsts)
        write(self.folder / "a.idx", b"MMIDIDX\0\0" + index)
        write(self.folder / "a.bin", struct.pack(f"<{len(self.flat)}i", *self.flat))
        return self.folder / "a"

    def olmo(self, code="I"):
        return write(self.folder / "token_ids_0.npy", struct.pack(f"<{len(self.flat)}{code}", *self.flat))

    def dolma(self):
        spans = "".join(f'{start},{end},"an,id",a.gz,1\r\n' for start, end in pairwise([0, *self.ends]))
        write(self.folder / "token_ids_0.csv.gz", gzip.compress(spans.encode()))
        return self.olmo("H").parent

    def numpy(self):
        np.save(self.folder / "a.npy", self.flat)
        return self.folder / "*.npy"

    def matrix(self):
        size = max(map(len, self.docs))
        np.save(self.folder / "a.npy", [[self.pad] * (size - len(ids)) + ids for ids in self.docs])
        return self.folder / "a.npy"

    def exported(self):
        run(EXPORT, input=self.prepared / "tokens", output=self.folder, format="megatron")
        return self.folder


FORMATS = ["parquet", "saved", "jsonl", "xz", "packed_and_padded", "datatrove", "datatroves_megatron", "megatron"]
FORMATS += ["olmo", "dolma", "numpy", "matrix", "exported"]


@pytest.fixture
def corpus(prepared, tmp_path, monkeypatch):
    for module in (arrays, tables):  # so that documents span chunks, and indexes have several blocks
        monkeypatch.setattr(module, "CHUNK_TOKENS", 701)
    for module in (arrays, megatron):
        monkeypatch.setattr(module, "BLOCK", 50)
    return Corpus(prepared, tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_store_of_the_text(corpus, name):
    printed = corpus.run(getattr(corpus, name)(), workers=2 if name == "saved" else 1)
    assert rows_of(corpus.out) == rows_of(corpus.prepared / "tokens")
    assert texts_of(corpus.prepared)[0] in printed
    assert not list(corpus.out.glob("data/*.loss"))
    counts = manifest(corpus.out)["counts"]
    assert (counts["read"], counts["documents"], counts["tokens"]) == (120, 120, len(corpus.flat))


def train_on(store, prepared, folder):
    """Each step takes all rows, since their order depends on a data set's fingerprint."""
    run(PACK, input=store, output=folder / "rows", seq_len=32)
    steps = {
        "max_steps": 4,
        "warmup_steps": 1,
        "per_device_train_batch_size": manifest(folder / "rows")["counts"]["rows"],
    }
    run(TRAIN, **run_flags(prepared, folder, **steps) | {"datasets": folder / "rows", "validation": None})
    return metrics(folder)


@pytest.fixture(scope="module")
def losses_of_the_text(prepared, tmp_path_factory):
    return train_on(prepared / "tokens", prepared, tmp_path_factory.mktemp("text"))


@pytest.mark.parametrize("name", [n if n == "datatrove" else pytest.param(n, marks=pytest.mark.full) for n in FORMATS])
def test_each_format_trains_to_the_losses_of_the_text(corpus, name, losses_of_the_text, tmp_path):
    corpus.run(getattr(corpus, name)())
    assert losses_of_the_text[3] < losses_of_the_text[0] - 0.01
    assert train_on(corpus.out, corpus.prepared, tmp_path) == pytest.approx(losses_of_the_text, abs=5e-6)


def test_a_datatrove_shard_is_linked_and_a_change_to_it_is_noticed(corpus, tmp_path):
    shard = corpus.datatrove(shuffle_documents=True, shuffle_chunk_size=64)
    before = snapshot(corpus.folder)
    corpus.run(shard)
    assert (corpus.out / "data/00000.ds").resolve() == shard
    run(SPLIT, input=corpus.out, output=tmp_path / "split", validation=5)
    expected = rows_of(tmp_path / "split/train")
    assert "already finished" in corpus.run(shard)
    moved = corpus.folder.rename(tmp_path / "moved")
    assert "is missing" in corpus.refused(moved)
    corpus.run(moved, overwrite=True)
    assert rows_of(tmp_path / "split/train") == expected
    corpus.run(moved, overwrite=True, pad_token_id=1)
    assert snapshot(moved) == before
    flip_bit(moved / shard.name)
    with pytest.raises(UserError, match="is damaged"):
        rows_of(corpus.out)
    assert call("tools/verify", corpus.out)[0] == 1


def test_a_store_can_be_moved_together_with_its_datatrove_shards(prepared, tmp_path):
    (tmp_path / "project").mkdir()
    corpus = Corpus(prepared, tmp_path / "project")
    corpus.run(corpus.datatrove())
    assert rows_of((tmp_path / "project").rename(tmp_path / "moved") / "out") == rows_of(prepared / "tokens")


@pytest.mark.parametrize(
    ("name", "ending", "lost"),
    [
        *[("datatrove", ".ds", 2), ("datatrove", ".index", 8), ("megatron", ".bin", 4), ("megatron", ".idx", 8)],
        *[("olmo", ".npy", 4), ("olmo", ".npy", 1), ("dolma", ".npy", 2), ("dolma", ".gz", 9), ("numpy", ".npy", 8)],
        *[("parquet", ".parquet", 9), ("saved", "00001-of-00002.arrow", 8), ("jsonl", ".gz", 20)],
        ("xz", ".xz", 20),
    ],
)
def test_a_file_that_is_cut_short_is_refused(corpus, name, ending, lost):
    given = getattr(corpus, name)()
    (path,) = corpus.folder.rglob(f"*{ending}")
    path.write_bytes(path.read_bytes()[:-lost])
    assert "cannot be imported" in corpus.refused(given)
    assert not (corpus.out / "manifest.json").exists()


def test_an_empty_or_unreadable_file_among_others_is_named(corpus):
    given = [corpus.jsonl(), write(corpus.folder / "b.jsonl", b"")]
    assert "b.jsonl is empty" in corpus.run(given)
    assert "first line is no JSON object" in corpus.refused(write(corpus.folder / "c.jsonl", b"[\n{}\n]"))


def test_signs_of_another_tokenizer_are_refused(corpus, tmp_path):
    assert "has id 9999" in corpus.refused(corpus.table(input_ids=[*corpus.docs, [9999]]))
    assert "has id -100" in corpus.refused(corpus.table(input_ids=[[-100, corpus.eos]]))
    np.save(tmp_path / "narrow.npy", np.array([9, corpus.eos], np.uint8))
    assert "too narrow" in corpus.refused(tmp_path / "narrow.npy")
    texts = write(tmp_path / "other.jsonl", [{"text": row["text"][::-1]} for row in documents(20)])
    run(BPE, input=texts, output=tmp_path / "other", vocab_size=400)  # the same size, and the same special tokens
    assert "--no-round-trip" in corpus.refused(corpus.parquet(), tokenizer=tmp_path / "other", dry_run=True)
    without_eos = corpus.table(input_ids=[ids[:-1] for ids in corpus.docs])
    assert "never occurs" in corpus.refused(without_eos)
    corpus.run(without_eos, no_eos=True)
    assert manifest(corpus.out)["counts"]["documents"] == 120


def test_rows_and_folders_that_are_open_to_doubt_are_refused(corpus):
    docs = corpus.docs
    for columns, words in [
        ({"text": ["a"]}, "no column input_ids"),
        ({"input_ids": ["1 2"]}, "not lists"),
        ({"input_ids": [[1, None]]}, "nulls"),
        ({"input_ids": docs, "labels": [[*ids[1:], -100] for ids in docs]}, "shifted"),
        ({"input_ids": docs, "labels": [ids[1:] for ids in docs]}, "not as long"),
        ({"input_ids": docs, "seq_lengths": [[2]] * 120}, "do not add up"),
        ({"input_ids": docs, "assistant_masks": [[0] * len(ids) for ids in docs]}, "no token to train on"),
        ({"input_ids": [ids + [77] * 9 for ids in docs]}, "--pad-token-id 77"),
    ]:
        assert words in corpus.refused(corpus.table(**columns))
    assert "twice" in corpus.refused([corpus.folder, corpus.folder / "a.parquet"])
    assert "needs no import" in corpus.refused(corpus.prepared / "tokens")
    corpus.table("validation-0.parquet", input_ids=docs)
    assert "held out" in corpus.refused(corpus.folder)
    corpus.megatron()
    assert "several formats" in corpus.refused(corpus.folder)
    (corpus.folder / "a.idx").unlink()
    assert "needs a.idx" in corpus.refused(corpus.folder / "a.bin")


@pytest.mark.parametrize("name", ["web_{}_000000.npy", "test_corpus.{}.npy", "{}/0.npy", "{}0.npy"])
def test_a_folder_with_a_held_out_file_is_refused_wherever_its_name_says_so(name, tmp_path):
    files = [write(tmp_path / name.format(word), b"ids") for word in ("interval", "train")]
    assert list_token_files([str(tmp_path)], tmp_path / "out") == files
    write(tmp_path / name.format("val"), b"ids")
    with pytest.raises(UserError, match=f"{name.format('val')} seems to be held out"):
        list_token_files([str(tmp_path)], tmp_path / "out")


@pytest.mark.parametrize("seed", range(60))
def test_random_packed_rows_come_apart_into_their_documents(seed):
    rng, eos = random.Random(seed), 1
    bos, pad = rng.choice([0, eos]), rng.choice([2, eos])
    told_by = rng.choice(["eos", "seq_lengths", "position_ids", "attention_mask"])
    special = SpecialIds(50, 50, bos, eos, pad, [0, 1, 2], [], [])
    inner = [*range(3, 50), *[eos] * 9 * (told_by != "eos")]
    groups = [
        [[bos, 3, *rng.choices(inner, k=rng.randrange(6)), 4, eos] for _ in range(count)]
        for count in [2, *rng.choices(range(4), k=8)]
    ]
    fills = [rng.randrange(4) if group else 0 for group in groups]

    def column(of_document, filler):
        rows = [
            [value for number, ids in enumerate(group, 1) for value in of_document(number, ids)] + filler * fill
            for group, fill in zip(groups, fills, strict=True)
        ]
        return ListColumn(np.array(list(chain(*rows))), np.array(list(map(len, rows))))

    columns = {
        "input_ids": column(lambda _, ids: ids, [pad]),
        "seq_lengths": column(lambda _, ids: [len(ids)], []),
        "position_ids": column(lambda _, ids: range(len(ids)), [0]),
        "attention_mask": column(lambda number, ids: [number] * len(ids), [0]),
    }
    rows, counts = {key: columns[key] for key in columns.keys() & {"input_ids", told_by}}, Counter()
    chunk = split_rows(rows, special, ImportOptions(), counts)
    assert [part.tolist() for part in np.split(chunk.ids, np.flatnonzero(chunk.starts)[1:])] == list(chain(*groups))
    assert (counts["padding"], counts["empty"]) == (sum(fills), groups.count([]))
    by_row = split_rows(
        rows, replace(special, of_chats=[3]), ImportOptions("auto" if told_by == "eos" else "rows"), counts
    )
    assert by_row.starts.sum() == len(groups) - groups.count([])


def test_packed_texts_are_no_conversations_where_bos_also_opens_turns(corpus, tmp_path):
    tokenizer = corpus.tokenizer
    tokenizer.bos_token, tokenizer.eos_token = "<|im_start|>", "<|im_end|>"  # as in Polygl0t/llm-foundry and SmolLM2
    tokenizer.save_pretrained(tmp_path / "tok")
    texts = [[tokenizer.bos_token_id, *ids[:-1], tokenizer.eos_token_id] for ids in corpus.docs[:3]]
    turns = [{"role": role, "content": "Olá"} for role in ("user", "assistant")]
    chat = tokenizer.apply_chat_template(turns, return_dict=False)
    corpus.run(corpus.table(input_ids=[list(chain(*texts)), chat]), tokenizer=tmp_path / "tok")
    assert [row["input_ids"] for row in rows_of(corpus.out)] == [*texts, chat]


def encode_chats(prepared, folder):
    texts = [row["text"] for row in documents(24, sentences=2)]
    roles = ["user", "assistant"] * 12
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    chats = write(folder / "chats.jsonl", [{"messages": turns[first : first + 4]} for first in range(0, 24, 4)])
    run(ENCODE, input=chats, output=folder / "chats", tokenizer=prepared / "tok")
    return folder / "chats", texts


@pytest.mark.parametrize("form", ["packed.parquet", "packed.jsonl", "assistant_masks", "olmo"])
def test_conversations_keep_their_masks_and_are_not_cut_at_eos(corpus, tmp_path, form):
    store, _ = encode_chats(corpus.prepared, tmp_path)
    rows = rows_of(store)
    corpus.docs, masks = [row["input_ids"] for row in rows], [[int(n >= 0) for n in row["labels"]] for row in rows]
    end_of_turn = next(label for label in reversed(rows[0]["labels"]) if label in corpus.tokenizer.added_tokens_decoder)
    assert corpus.docs[0].count(end_of_turn) > 1
    if form == "olmo":
        corpus.flat, corpus.ends = list(chain(*corpus.docs)), list(accumulate(map(len, corpus.docs)))
        write(corpus.folder / "labels_mask_0.npy", bytes(chain(*masks)))
        given = corpus.dolma()
    elif form == "assistant_masks":
        given = corpus.table(input_ids=corpus.docs, assistant_masks=masks)
    else:
        run(PACK, input=store, output=tmp_path / "rows", seq_len=1024)
        assert manifest(tmp_path / "rows")["counts"]["rows"] < len(rows)
        run(EXPORT, input=tmp_path / "rows", output=(given := tmp_path / form))
    corpus.run(given, eos_token_id=end_of_turn)
    assert sorted(rows_of(corpus.out), key=str) == sorted(rows, key=str)


def test_the_megatron_export_is_datatroves_and_refuses_what_it_cannot_hold(corpus, tmp_path):
    theirs = corpus.datatroves_megatron()
    run(EXPORT, input=corpus.prepared / "tokens", output=corpus.out, format="megatron")
    assert [path.read_bytes() for path in sorted(corpus.out.glob("tokens.*"))] == [path.read_bytes() for path in theirs]
    for given, words in [(corpus.prepared / "train", "packed"), (encode_chats(corpus.prepared, tmp_path)[0], "mask")]:
        assert words in refused(EXPORT, input=given, output=tmp_path / "other", format="megatron")


@pytest.mark.parametrize("max_length", [None, 24])
def test_a_decontaminated_store_is_that_of_the_decontaminated_text(prepared, tmp_path, max_length):
    """No window of 24 tokens holds 13 words, so there the item is found only across windows."""
    texts, flags = documents(12, sentences=3), {"tokenizer": prepared / "tok", "max_length": max_length}
    raw, against = (
        write(tmp_path / "raw.jsonl", texts),
        write(tmp_path / "test.jsonl", [{"text": texts[4]["text"][20:]}]),
    )
    run(DECONTAMINATE, input=raw, output=tmp_path / "clean", against=against)
    run(ENCODE, input=tmp_path / "clean", output=tmp_path / "expected", **flags)
    run(ENCODE, input=raw, output=tmp_path / "tokens", **flags)
    run(DECONTAMINATE, input=tmp_path / "tokens", output=tmp_path / "out", against=against, tokenizer=prepared / "tok")
    assert snapshot(tmp_path / "out/data") == snapshot(tmp_path / "expected/data")
    assert manifest(tmp_path / "out")["seq_len"] == max_length
    assert "".join(row["text"] for row in records(tmp_path / "out", "rejected")) == texts[4]["text"]


def test_decontamination_keeps_masks_and_takes_an_imported_store(corpus, tmp_path):
    store, texts = encode_chats(corpus.prepared, tmp_path)
    corpus.run(corpus.datatrove())
    against = write(tmp_path / "test.jsonl", [{"text": texts[2]}, {"text": texts_of(corpus.prepared)[-1]}])
    flags = {"output": tmp_path / "clean", "against": against}
    assert "--tokenizer" in refused(DECONTAMINATE, input=store, **flags)
    assert "before split.py" in refused(DECONTAMINATE, input=corpus.prepared / "train", tokenizer=corpus.tok, **flags)
    run(DECONTAMINATE, input=[store, corpus.out], tokenizer=corpus.tok, workers=2, **flags)
    assert rows_of(tmp_path / "clean") == rows_of(store)[1:] + rows_of(corpus.out)[:-1]


if __name__ == "__main__":
    main(__file__)
