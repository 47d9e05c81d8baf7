"""Encoding, splitting, packing and export."""

import binascii
import random
import re
import shutil
from collections import Counter
from itertools import chain

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, DataCollatorWithFlattening, PreTrainedTokenizerFast

from llm_foundry.data.tokenization.stores.bin_packing import assign_rows
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.tokens import dataset
from llm_foundry.shared.tokens.checksums import ArrayFile, create_with_checksums
from llm_foundry.shared.tokens.dataset import open_dataset
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.seeds import permute
from llm_foundry.tools.benchmarks.token_stores import write_store

from helpers import (
    BPE,
    CORPUS,
    ENCODE,
    EXPORT,
    PACK,
    SPLIT,
    as_released,
    call,
    documents,
    jsonl,
    main,
    manifest,
    needs_corpus,
    read_jsonl,
    refused,
    run,
    snapshot,
    write,
)


def rows_of(folder):
    return [[piece.tolist() for piece in row] for row in open_dataset(str(folder)).rows()]


def documents_of(folder):
    return [document for (document,) in rows_of(folder)]


def word_tokenizer(folder, size, added=(), bos=False, **roles):
    """A tokenizer in which the word wN has the id N."""
    backend = Tokenizer(models.WordLevel({"</s>": 0, "<s>": 1} | {f"w{n}": n for n in range(2, size)}, "w2"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.enable_truncation(2)  # as some published tokenizers are saved
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **{"eos_token": "</s>", "bos_token": "<s>"} | roles)
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)
    return folder


def encode(tmp_path, texts, tokenizer, name="tokens", **flags):
    source = write(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    run(ENCODE, input=source, output=tmp_path / name, tokenizer=tokenizer, **flags)
    return tmp_path / name


def numbered(lengths):
    """Documents in which no token occurs twice."""
    tokens = iter(range(sum(lengths)))
    return [[next(tokens) for _ in range(length)] for length in lengths]


def test_ids_equal_those_of_transformers_and_datatrove_reads_the_store(prepared):
    from datatrove.utils.dataset import DatatroveFileDataset

    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    texts = [row["text"] for path in sorted((prepared / "raw").iterdir()) for row in read_jsonl(path)]
    expected = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    assert documents_of(prepared / "tokens") == expected
    assert manifest(prepared / "tokens")["counts"]["tokens"] == sum(map(len, expected))
    first = DatatroveFileDataset(str(prepared / "tokens/data/00000.ds"), 63, return_positions=True)[0]
    assert first["input_ids"].tolist() == list(chain(*expected))[:64]
    assert first["positions"].tolist() == list(chain(*map(range, map(len, expected))))[:64]


def test_special_tokens_typed_in_a_document_stay_text_and_empty_documents_are_counted(prepared, tmp_path):
    store = encode(tmp_path, ["", "a <|endoftext|> <|im_start|> b"], prepared / "tok")
    (document,) = documents_of(store)
    assert min(document[:-1]) >= 7
    assert AutoTokenizer.from_pretrained(prepared / "tok").decode(document[:-1]) == "a <|endoftext|> <|im_start|> b"
    assert manifest(store)["counts"]["rejected"] == {"empty": 1}


def test_a_released_store_is_another_jobs_only_if_its_input_spells_out_a_tag(prepared, tmp_path):
    for name, text in (("plain", "a think b"), ("tagged", "a <think> b")):
        store = as_released(encode(tmp_path, [text], prepared / "tok", name))
        flags = {"input": tmp_path / "a.jsonl", "output": store, "tokenizer": prepared / "tok"}
        if name == "tagged":
            assert "typed_tags" in refused(ENCODE, **flags)
            run(ENCODE, **flags, overwrite=True)
        assert "already finished" in run(ENCODE, **flags)


@pytest.mark.parametrize(("text", "code"), [("a think b", 0), ("a <think> b", 2)])
def test_an_index_of_a_released_store_survives_its_remaking_unless_tags_moved_the_tokens(
    prepared, tmp_path, text, code
):
    store = as_released(encode(tmp_path, [text], prepared / "tok"))
    run(PACK, input=store, output=tmp_path / "packed", seq_len=8)
    shutil.rmtree(store)
    encode(tmp_path, [text], prepared / "tok")
    assert call(EXPORT, input=tmp_path / "packed", output=tmp_path / "rows.jsonl")[0] == code


def test_bos_follows_the_tokenizer_unless_told_otherwise(tmp_path):
    with_bos, without = word_tokenizer(tmp_path / "a", 9, bos=True), word_tokenizer(tmp_path / "b", 9)
    assert documents_of(encode(tmp_path, ["w3 w4 w5"], with_bos, "1")) == [[1, 3, 4, 5, 0]]
    assert documents_of(encode(tmp_path, ["w3 w4 w5"], without, "2")) == [[3, 4, 5, 0]]
    assert documents_of(encode(tmp_path, ["w3"], without, "3", bos=True, no_eos=True)) == [[1, 3]]
    no_eos = word_tokenizer(tmp_path / "c", 9, eos_token=None)
    assert "--no-eos" in refused(ENCODE, input=tmp_path / "a.jsonl", output=tmp_path / "4", tokenizer=no_eos)


@pytest.mark.parametrize(("max_length", "stride"), [(5, 0), (6, 2), (4, 1), (30, 5)])
def test_windows_equal_those_of_the_tokenizers_library(tmp_path, max_length, stride):
    folder = word_tokenizer(tmp_path / "tok", 40, bos=True)
    texts = [" ".join(f"w{n}" for n in range(3, 3 + length)) for length in range(1, 14)]
    windows = AutoTokenizer.from_pretrained(folder)(
        texts, truncation=True, max_length=max_length - 1, stride=stride, return_overflowing_tokens=True
    )
    store = encode(tmp_path, texts, folder, max_length=max_length, stride=stride)
    assert documents_of(store) == [[*window, 0] for window in windows["input_ids"]]


@pytest.mark.parametrize(
    ("size", "added", "text", "expected", "width"),
    [
        (70_001, [], "w70000 w65536", [70_000, 65_536, 0], 4),
        (65_536, ["extra"], "w65535 extra", [65_535, 65_536, 0], 4),
        (65_536, [], "w65535", [65_535, 0], 2),
    ],
)
def test_ids_past_16_bits_are_exact(tmp_path, size, added, text, expected, width):
    store = encode(tmp_path, [text], word_tokenizer(tmp_path / "tok", size, added))
    run(PACK, input=store, output=tmp_path / "packed", seq_len=8)
    run(EXPORT, input=tmp_path / "packed", output=tmp_path / "rows.jsonl")
    assert read_jsonl(tmp_path / "rows.jsonl")[0]["input_ids"] == expected
    assert (store / "data/00000.ds").stat().st_size == width * len(expected)


@pytest.mark.parametrize("strategy", ["bfd", "concat"])
def test_offsets_past_32_bits_are_exact(tmp_path, strategy):
    """The store is a sparse file of 8 GiB, whose last document starts past token 2**32."""
    store = write_store(tmp_path / "store", [[[0], [0], [5, 6, 7]]], 400)
    start = 2**32 + 10
    with (store / "data/00000.ds").open("r+b") as file:
        file.seek(2 * start)
        file.write(np.array([5, 6, 7], "<u2").tobytes())
    np.array([2**31, start, start + 3], "<u8").tofile(store / "data/00000.ds.index")
    stored = manifest(as_released(store))
    stored["files"]["data/00000.ds"] = 2 * (start + 3)
    write(store / "manifest.json", jsonl([stored]))
    run(PACK, input=store, output=tmp_path / "packed", seq_len=2**20, strategy=strategy)
    packed = open_dataset(str(tmp_path / "packed"))
    assert packed.manifest["counts"]["tokens"] == start + 3
    assert packed.row(len(packed) - 1)[-1].tolist() == [5, 6, 7]
    (store / "data/00000.ds").unlink()


@pytest.mark.parametrize("strategy", ["bfd", "concat"])
@pytest.mark.parametrize("seed", range(6))
def test_packing_conserves_every_token(tmp_path, monkeypatch, strategy, seed):
    monkeypatch.setattr(dataset, "BLOCK", 7)
    monkeypatch.setattr("llm_foundry.data.tokenization.stores.bin_packing.BLOCK", 7)
    rng = random.Random(seed)
    length = rng.randint(2, 40)
    lengths = [length - 1, length, length + 1, 3 * length, *(rng.randint(1, 2 * length) for _ in range(seed * 12))]
    content = numbered(lengths)
    stores = [
        write_store(tmp_path / "a", [content[:1], content[1:3]], 2**17),
        write_store(tmp_path / "b", [content[3:]], 2**17),
    ]
    run(PACK, input=stores, output=tmp_path / "packed", seq_len=length, strategy=strategy)
    rows = rows_of(tmp_path / "packed")
    pieces, sizes = list(chain(*rows)), [sum(map(len, row)) for row in rows]
    assert sorted(chain(*pieces)) == list(range(sum(lengths)))
    assert 0 < min(sizes) <= max(sizes) <= length
    owner = {token: number for number, document in enumerate(content) for token in document}
    assert all(owner[piece[0]] == owner[piece[-1]] for piece in pieces)
    cut = [number for number, count in Counter(owner[piece[0]] for piece in pieces).items() if count > 1]
    assert manifest(tmp_path / "packed")["counts"]["documents_split"] == len(cut)
    if strategy == "bfd":
        assert all(lengths[number] > length for number in cut)
    else:
        assert list(chain(*pieces)) == list(range(sum(lengths)))
        assert set(sizes[:-1]) == {length}


@pytest.mark.parametrize("seed", range(40))
def test_best_fit_leaves_the_room_of_the_textbook_algorithm(seed):
    rng = random.Random(seed)
    capacity = rng.randint(2, 60)
    lengths = [rng.randint(1, rng.randint(1, capacity)) for _ in range(rng.randint(1, 300))]
    rooms = []
    for length in sorted(lengths, reverse=True):
        if fitting := [room for room in rooms if room >= length]:
            rooms[rooms.index(min(fitting))] -= length
        else:
            rooms.append(capacity - length)
    filled = np.bincount(assign_rows(np.array(lengths, np.uint32), capacity), weights=lengths)
    assert sorted(capacity - filled) == sorted(rooms)


@pytest.mark.full
@needs_corpus
def test_real_text_fills_its_rows_and_only_longer_documents_are_split(tmp_path):
    run(ENCODE, input=CORPUS / "text", output=tmp_path / "tokens", tokenizer="openai-community/gpt2")
    run(PACK, input=tmp_path / "tokens", output=tmp_path / "packed", seq_len=2048)
    whole, pieces = (
        [piece.tobytes() for row in open_dataset(str(tmp_path / name)).rows() for piece in row]
        for name in ("tokens", "packed")
    )
    cut = [document[start : start + 4096] for document in whole for start in range(0, len(document), 4096)]
    assert sorted(pieces) == sorted(cut)
    found = manifest(tmp_path / "packed")
    print(f"Fill: {found['fill']:.4%}")
    assert found["fill"] == sum(map(len, whole)) / (found["counts"]["rows"] * 4096) >= 0.995
    assert found["counts"]["documents_split"] == sum(len(document) > 4096 for document in whole)


def test_a_token_budget_takes_the_first_whole_documents(prepared, tmp_path):
    run(PACK, input=prepared / "tokens", output=tmp_path, seq_len=32, max_tokens="0.5k")
    totals = np.cumsum([len(row[0]) for row in open_dataset(str(prepared / "tokens")).rows()])
    counts = manifest(tmp_path)["counts"]
    assert (counts["tokens"], counts["rejected"]) == (totals[totals <= 500][-1], {"over_budget": (totals > 500).sum()})


def test_a_split_is_disjoint_complete_and_repeatable_and_leaves_its_inputs_alone(tmp_path, monkeypatch):
    content = numbered([1 + number % 5 for number in range(200)])
    stores = [
        write_store(tmp_path / "in/a", [content[:50], content[50:120]], 999),
        write_store(tmp_path / "in/b", [content[120:]], 999),
    ]
    before = snapshot(tmp_path / "in")
    share = re.search(r"--validation (\S+) keeps", run(SPLIT, input=stores, output=tmp_path / "one", validation=20))[1]
    monkeypatch.setattr(dataset, "BLOCK", 7)
    run(SPLIT, input=stores, output=tmp_path / "share", validation=share)
    run(SPLIT, input=stores, output=tmp_path / "other", validation=20, seed=1)
    train, validation = (documents_of(tmp_path / "one" / half) for half in ("train", "validation"))
    assert len(validation) == 20
    assert sorted(train + validation) == content
    assert validation[0] < content[100] < validation[-1]
    assert documents_of(tmp_path / "share/validation") == validation
    assert documents_of(tmp_path / "other/validation") != validation
    assert snapshot(tmp_path / "in") == before
    assert "nothing to train on" in refused(SPLIT, input=stores, output=tmp_path / "all", validation=200)
    assert "would change the input" in refused(SPLIT, input=stores, output=stores[0], validation=2, overwrite=True)


def words(numbers):
    return " ".join(f"w{number}" for number in numbers)


def sides(store, output, **flags):
    """The texts on each side, by number. Text N consists of the word wN alone."""
    run(SPLIT, input=store, output=output, **flags)
    return [{document[0] for document in documents_of(output / half)} for half in ("train", "validation")]


@pytest.fixture(scope="module")
def many_words(tmp_path_factory):
    return word_tokenizer(tmp_path_factory.mktemp("words"), 700)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("validation", [0.1, 40, 1e-6])
def test_a_text_keeps_its_side_after_an_append_and_so_do_its_copies_and_windows(
    tmp_path, many_words, validation, released
):
    def add(name, numbers, **flags):
        texts = [{"text": words([number] * (1 + number % 3 * 4))} for number in numbers]  # of 1 to 3 windows
        source = write(tmp_path / f"{name}.jsonl", texts)
        run(ENCODE, input=source, output=tmp_path / "tokens", tokenizer=many_words, max_length=5, **flags)

    add("first", [*range(3, 300), *range(3, 50)])
    store = as_released(tmp_path / "tokens") if released else tmp_path / "tokens"
    train, held = sides(store, tmp_path / "before", validation=validation)
    for name, numbers in (("second", range(450, 100, -1)), ("third", range(450, 600))):
        add(name, numbers, append=True)
        new_train, new_held = sides(store, tmp_path / name, validation=validation)
        assert held and held <= new_held and train <= new_train and not new_train & new_held
    assert new_train | new_held == set(range(3, 600))
    assert validation != 0.1 or 35 < len(new_held) < 85


def test_a_side_depends_on_neither_order_nor_windows_nor_tokenizer(tmp_path, many_words):
    texts = [words([number] * 4) for number in range(3, 200)]
    plain = sides(encode(tmp_path, texts, many_words), tmp_path / "a", validation=0.2)
    other = word_tokenizer(tmp_path / "tok", 300, eos_token="<s>")
    store = encode(tmp_path, texts[::-1], other, "windows", max_length=3)  # each text fills its last window
    assert sides(store, tmp_path / "b", validation=0.2) == plain
    rest, second = sides(tmp_path / "a/train", tmp_path / "c", validation=0.2)
    assert 20 < len(second) < 45
    assert rest | second == plain[0]


def test_a_number_that_an_append_would_inflate_is_refused(tmp_path, many_words):
    store = encode(tmp_path, [words([number]) for number in range(3, 23)], many_words)
    more = write(tmp_path / "b.jsonl", [{"text": words([number])} for number in range(23, 103)])
    run(ENCODE, input=more, output=store, tokenizer=many_words, append=True)
    assert "about 50 of all 100" in refused(SPLIT, input=store, output=tmp_path / "split", validation=10)


def flip_a_bit(path, place):
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("seed", range(5))
def test_a_read_gives_the_written_items_or_fails_just_when_it_touches_a_damaged_block(tmp_path, seed):
    rng = np.random.default_rng(seed)
    content = [rng.integers(999, size=size).astype("<u2") for size in rng.integers(1, 3000, 8)]
    folder = OutputDir(tmp_path)
    folder.prepare()
    with create_with_checksums(folder, "a") as file:
        for part in content:
            file.write(part)
    items, raw = np.concatenate(content), (tmp_path / "a").read_bytes()
    blocks = [binascii.crc32(raw[start : start + 4096]) for start in range(0, len(raw), 4096)]
    assert np.fromfile(tmp_path / "a.crc32", "<u4").tolist() == blocks
    flip_a_bit(tmp_path / "a", place := int(rng.integers(len(raw))))
    array = ArrayFile(str(tmp_path / "a"), items.dtype, "", True, "encode.py")
    for first, last in np.sort(rng.integers(len(items), size=(100, 2))).tolist():
        if first // 2048 <= place // 4096 <= last // 2048:
            with pytest.raises(UserError, match="is damaged"):
                array.read(first, last + 1 - first)
        else:
            assert array.read(first, last + 1 - first).tolist() == items[first : last + 1].tolist()


@pytest.mark.parametrize(
    ("name", "script", "source", "flags"),
    [
        ("tokens/data/00000.ds", EXPORT, "train", {}),
        ("tokens/data/00000.ds", PACK, "tokens", {"seq_len": 8, "materialize": True}),
        ("tokens/data/00001.ds.crc32", EXPORT, "tokens", {}),
        ("tokens/data/00000.ds.index", PACK, "tokens", {"seq_len": 8}),
        ("tokens/data/00002.ds.keys", SPLIT, "tokens", {"validation": 5}),
        ("split/train/data/pieces.bin", PACK, "split/train", {"seq_len": 8}),
        ("train/data/pieces.bin", "tools/subset", "train", {"tokens": 100}),
        ("train/data/rows.bin", EXPORT, "train", {}),
    ],
)
def test_each_stage_refuses_a_damaged_file_that_it_reads(prepared, tmp_path, name, script, source, flags):
    root = shutil.copytree(prepared, tmp_path / "copy")
    flip_a_bit(root / name, 1)
    message = refused(script, input=root / source, output=tmp_path / "out.jsonl", **flags)
    assert f"{name.removesuffix('.crc32')} is damaged" in message


def test_a_damaged_loss_mask_is_refused_until_the_store_is_made_again(prepared, tmp_path):
    turns = [{"role": role, "content": "Yes."} for role in ("user", "assistant")]
    flags = {"input": write(tmp_path / "a.jsonl", [{"messages": turns}]), "tokenizer": prepared / "tok"}
    run(ENCODE, **flags, output=tmp_path / "tokens")
    run(PACK, input=tmp_path / "tokens", output=tmp_path / "packed", seq_len=64)
    flip_a_bit(tmp_path / "tokens/data/00000.ds.loss", 2)
    assert ".ds.loss is damaged" in refused(EXPORT, input=tmp_path / "packed", output=tmp_path / "rows.jsonl")
    run(ENCODE, **flags, output=tmp_path / "tokens", overwrite=True)
    run(EXPORT, input=tmp_path / "packed", output=tmp_path / "rows.jsonl")
    assert read_jsonl(tmp_path / "rows.jsonl")[0]["labels"][2] == -100


def test_a_store_made_again_with_other_tokens_under_its_fingerprint_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("llm_foundry.tools.benchmarks.token_stores.digest", lambda value: "same")
    store = write_store(tmp_path / "store", [numbered([3] * 9)], 99)
    steps = [
        (SPLIT, {"input": store, "output": tmp_path / "split", "validation": 2}),
        (PACK, {"input": store, "output": tmp_path / "packed", "seq_len": 8}),
        ("tools/subset", {"input": tmp_path / "packed", "output": tmp_path / "subset", "tokens": 12}),
        (EXPORT, {"input": tmp_path / "subset", "output": tmp_path / "rows.jsonl"}),
    ]
    for script, flags in steps:
        run(script, **flags)
    shutil.rmtree(store)
    write_store(store, [numbered([3] * 9)[::-1]], 99)
    for index in ("split/train", "packed", "subset"):
        assert "has changed since" in refused(EXPORT, input=tmp_path / index, output=tmp_path / "other.jsonl")
    for script, flags in steps:
        assert "inputs differ" in refused(script, **flags)
        run(script, **flags, overwrite=True)


def test_a_shuffle_is_a_permutation_and_its_values_never_change():
    for size in [*range(1, 40), 1000, 4097]:
        assert sorted(permute(np.arange(size), size, size).tolist()) == list(range(size))
    firsts = Counter(int(permute(np.arange(1), 5, seed)[0]) for seed in range(1000))
    assert min(firsts.values()) > 150
    # Stored splits and checkpoints depend on these.
    assert permute(np.arange(3), 10**12, 7).tolist() == [207594126067, 712442954052, 923590510295]


def test_indexes_move_with_their_store_and_notice_when_it_changes(prepared, tmp_path):
    root = shutil.copytree(prepared, tmp_path / "moved")
    before, contents = rows_of(prepared / "train"), open_dataset(str(prepared / "train")).contents()
    assert rows_of(root / "train") == before
    flags = {"output": root / "tokens", "tokenizer": root / "tok"}
    run(ENCODE, input=write(tmp_path / "more.jsonl", documents(2)), **flags, append=True)
    assert len(documents_of(root / "tokens")) == 122
    assert len(contents) == 2
    assert open_dataset(str(root / "train")).contents() == contents
    assert rows_of(root / "train") == before
    run(ENCODE, input=tmp_path / "more.jsonl", **flags, overwrite=True)
    assert "has changed since" in refused(EXPORT, input=root / "train", output=tmp_path / "x.jsonl")
    shutil.rmtree(root / "tokens")
    assert "Move the two together" in refused(EXPORT, input=root / "train", output=tmp_path / "x.jsonl")


def test_no_stage_overwrites_what_it_reads(prepared, tmp_path):
    root = shutil.copytree(prepared, tmp_path / "copy")
    before = snapshot(root)
    assert "would change" in refused(PACK, input=root / "split/train", output=root / "split", seq_len=8, overwrite=True)
    assert "half of a split" in refused(
        PACK, input=root / "tokens", output=root / "split/train", seq_len=8, overwrite=True
    )
    assert "would change" in refused(
        ENCODE, input=root / "raw", tokenizer=root / "tok", output=root / "tok", overwrite=True
    )
    assert snapshot(root) == before


def test_an_index_notices_the_same_documents_in_other_shards(prepared, tmp_path):
    first = write(tmp_path / "texts/a.txt", b"one")
    write(tmp_path / "texts/b.txt", b"two")
    flags = {"output": tmp_path / "tokens", "tokenizer": prepared / "tok"}
    run(ENCODE, input=first.parent, **flags)
    run(PACK, input=flags["output"], output=tmp_path / "packed", seq_len=8)
    run(ENCODE, input=first, **flags, overwrite=True)
    run(ENCODE, input=first.parent, **flags, append=True)
    assert "has changed since" in refused(EXPORT, input=tmp_path / "packed", output=tmp_path / "x.jsonl")
    run(PACK, input=flags["output"], output=tmp_path / "packed", seq_len=8, overwrite=True)
    assert sum(map(len, rows_of(tmp_path / "packed"))) == 2


def test_a_misspelt_tokenizer_folder_is_not_looked_up_on_the_hub(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(prepared)
    assert "Did you mean 'tok'?" in refused(ENCODE, input="raw", output=tmp_path / "out", tokenizer="tokk")


def test_the_wrong_kind_of_input_is_explained(prepared, tmp_path):
    def packing(source):
        return refused(PACK, input=source, output=tmp_path / "out", seq_len=8)

    assert "split/train" in packing(prepared / "split")
    assert "already packed" in packing(prepared / "train")
    assert "no token store" in packing(prepared / "raw")
    assert "given twice" in packing([prepared / "tokens"] * 2)
    assert "given twice" in packing([f"{prepared}/tokens:0-60", f"{prepared}/tokens:40-100"])
    assert "given twice" in packing([prepared / "tokens", prepared / "split/train"])
    run(PACK, input=[prepared / "split/train", prepared / "split/validation"], output=tmp_path / "both", seq_len=8)
    assert "different tokenizers" in packing([prepared / "tokens", write_store(tmp_path / "other", [[[1]]], 9)])
    assert "no text records" in refused(BPE, input=prepared / "tokens", output=tmp_path / "out")
    for tokenizer, message in ((tmp_path / "absent", "no such folder"), (prepared / "raw", "holds no tokenizer")):
        assert message in refused(ENCODE, input=prepared / "raw", output=tmp_path / "out", tokenizer=tokenizer)


def test_exported_rows_equal_those_of_the_flattening_collator(prepared, tmp_path):
    """No label spans two documents."""
    run(EXPORT, input=prepared / "train", output=tmp_path / "rows.jsonl.gz")
    collate = DataCollatorWithFlattening(return_tensors="np")
    expected = [collate([{"input_ids": piece} for piece in row]) for row in rows_of(prepared / "train")]
    assert read_jsonl(tmp_path / "rows.jsonl.gz") == [
        {key: value[0].tolist() for key, value in row.items()} for row in expected
    ]


def test_exported_masks_are_those_of_transformers(prepared, tmp_path):
    from transformers import AutoTokenizer

    turns = [{"role": role, "content": f"As {role}."} for role in ("user", "assistant") * 2]
    source = write(tmp_path / "a.jsonl", [{"messages": turns}])
    run(ENCODE, input=source, tokenizer=prepared / "tok", output=tmp_path / "tokens")
    more = ["assistant_masks", "attention_mask"]
    run(EXPORT, input=tmp_path / "tokens", more_columns=more, output=tmp_path / "rows.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(prepared / "tok")
    expected = tokenizer.apply_chat_template(turns, return_dict=True, return_assistant_tokens_mask=True)
    (row,) = read_jsonl(tmp_path / "rows.jsonl")
    assert all(row[column] == expected[column] for column in ("input_ids", *more))
    assert "see each other" in refused(EXPORT, input=prepared / "train", more_columns=more, output=tmp_path / "b.jsonl")


def test_export_replaces_only_its_own_file(prepared, tmp_path):
    target = tmp_path / "rows.jsonl"
    run(EXPORT, input=prepared / "train", output=target)
    assert "already finished" in run(EXPORT, input=prepared / "train", output=target)
    assert "--overwrite" in refused(EXPORT, input=f"{prepared}/tokens:0-50", output=target)
    run(EXPORT, input=f"{prepared}/tokens:0-50", output=target, overwrite=True)
    assert [row["input_ids"] for row in read_jsonl(target)] == documents_of(prepared / "tokens")[:60]
    write(target, b"mine")
    assert "did not write it" in refused(EXPORT, input=prepared / "train", output=target, overwrite=True)
    assert target.read_bytes() == b"mine"


if __name__ == "__main__":
    main(__file__)
