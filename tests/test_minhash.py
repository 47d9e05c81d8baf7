"""Near-duplicate removal (pitfall 12)."""

import random
import struct

import numpy as np
import pytest
from datatrove.data import Document
from datatrove.pipeline.dedup import minhash as stock

from llm_foundry.data.filters.duplicates import clusters, removal, signatures
from llm_foundry.shared.folder import Folder

from helpers import MINHASH, WORDS, call, ids, jsonl, main, manifest, prose, records, refused, results, run, write


@pytest.fixture
def planted():
    """60 unique documents and 12 clusters of near-duplicates, shuffled. An id starts with its cluster."""
    rows = [{"id": f"u{number}/0", "text": prose(f"unique{number}", 30)} for number in range(60)]
    for cluster in range(12):
        text = prose(f"cluster{cluster}", 30)
        variants = [text, text.upper(), text.replace(".", " !"), f"{text} One more.", text][: 2 + cluster % 4]
        rows += [{"id": f"c{cluster}/{number}", "text": variant} for number, variant in enumerate(variants)]
    random.Random(0).shuffle(rows)
    return rows


def spread(folder, rows, files):
    size = -(-len(rows) // files)
    for number in range(files):
        write(folder / f"{number}.jsonl", rows[number * size : (number + 1) * size])
    return folder


def firsts(rows):
    kept = {}
    for row in rows:
        kept.setdefault(row["id"].split("/")[0], row["id"])
    return list(kept.values())


@pytest.mark.parametrize("files", [1, 5])
@pytest.mark.parametrize("small_blocks", [False, True])
def test_each_cluster_keeps_its_first_member_and_unique_documents_survive(
    tmp_path, monkeypatch, planted, files, small_blocks
):
    if small_blocks:
        monkeypatch.setattr(signatures, "RUN_DOCUMENTS", 7)
        monkeypatch.setattr(clusters, "KEYS_AT_ONCE", 40)
    run(MINHASH, input=spread(tmp_path / "raw", planted, files), output=tmp_path / "out", language="en")
    kept, removed = records(tmp_path / "out"), records(tmp_path / "out", "rejected")
    assert ids(kept) == firsts(planted)
    assert manifest(tmp_path / "out")["counts"] == {"read": 102, "written": 72, "rejected": {"duplicate": 30}}
    assert sum(row["metadata"]["minhash_cluster_size"] for row in kept) == 102
    keeper = {row["metadata"]["minhash_cluster_id"]: row["id"].split("/")[0] for row in kept}
    assert all(keeper[row["metadata"]["minhash_cluster_id"]] == row["id"].split("/")[0] for row in removed)


def test_malformed_and_very_short_documents_do_not_shift_the_positions(tmp_path, planted):
    short = [{"id": f"s{number}/0", "text": "Too short."} for number in range(2)]
    source = write(tmp_path / "a.jsonl", jsonl(short) + b"{broken\n" + jsonl(planted))
    run(MINHASH, input=source, output=tmp_path / "out", language="en")
    assert ids(records(tmp_path / "out")) == firsts(short + planted)
    run(MINHASH, input=write(tmp_path / "b.jsonl", short), output=tmp_path / "none signed", language="en")
    assert len(records(tmp_path / "none signed")) == 2


def test_signatures_and_clusters_equal_stock_datatrove(tmp_path):
    rng, words = random.Random(0), prose(0, 40).split()
    # Edits of every size, so that many pairs lie near the threshold.
    texts = [" ".join(rng.choice(WORDS) if rng.random() < n / 1000 else word for word in words) for n in range(60)]
    texts.append(prose(1, 400))
    folder = str(tmp_path)
    stock.MinhashDedupSignature(f"{folder}/sigs").run(Document(text, str(n)) for n, text in enumerate(texts))
    for bucket in range(14):
        stock.MinhashDedupBuckets(f"{folder}/sigs", f"{folder}/dups").run(None, bucket, 14)
    stock.MinhashDedupCluster(f"{folder}/dups", f"{folder}/clusters", save_cluster_size=True).run()

    signer = signatures.Signer(signatures.MinhashSettings("eng_Latn"))
    for *hashes, number in struct.iter_unpack("<8QI", (tmp_path / "sigs/bucket_003/00000.minhash.sig").read_bytes()):
        assert signer.signature(texts[number])[3].tolist() == hashes
    run(
        MINHASH,
        input=write(tmp_path / "a.jsonl", [{"id": n, "text": t} for n, t in enumerate(texts)]),
        output=tmp_path / "out",
        language="en",
    )
    rows = records(tmp_path / "out") + records(tmp_path / "out", "rejected")
    ours = {int(row["id"]): size for row in rows if (size := row["metadata"]["minhash_cluster_size"]) > 1}
    assert ours == dict(struct.iter_unpack("<2I", (tmp_path / "clusters/000000.sizes").read_bytes()))
    assert 10 < len(ours) < 55


@pytest.mark.parametrize("seed", range(10))
def test_clusters_are_the_connected_components_of_all_pairs(tmp_path, seed):
    rng, folder = np.random.default_rng(seed), Folder(tmp_path)
    folder.prepare()
    pairs = rng.integers(0, 150, (6, 2, 15)) + 2**33
    for number, block in enumerate(pairs):
        np.save(tmp_path / f"{number}.npy", block)
    clusters.write_clusters([f"{number}.npy" for number in range(6)], folder, lambda share: None)
    groups = {}
    for a, b in np.concatenate(pairs, axis=1).T.tolist():
        joined = groups.get(a, {a}) | groups.get(b, {b})
        groups.update(dict.fromkeys(joined, joined))
    expected = [(document, min(group), len(group)) for document, group in sorted(groups.items())]
    assert clusters.members_between(tmp_path, 0, 2**40).tolist() == expected


@pytest.fixture
def stopped_after_signing(tmp_path, monkeypatch, planted):
    flags = {"input": spread(tmp_path / "raw", planted, 3), "output": tmp_path / "out", "language": "en"}

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(removal, "key_ranges", interrupt)
        assert call(MINHASH, **flags)[0] == 130
    return flags


def test_cut_signatures_are_computed_again(stopped_after_signing, tmp_path, planted):
    cut = tmp_path / "out/signatures/00001-0.npy"
    cut.write_bytes(cut.read_bytes()[:-24])
    assert "signatures: continuing with 1 of 3" in run(MINHASH, **stopped_after_signing)
    assert ids(records(tmp_path / "out")) == firsts(planted)


def test_signatures_of_other_settings_or_sharding_are_refused(stopped_after_signing, tmp_path, planted):
    assert "n_grams: 5 -> 3" in refused(MINHASH, **stopped_after_signing, n_grams=3)
    spread(tmp_path / "raw", planted, 4)
    assert "inputs differ" in refused(MINHASH, **stopped_after_signing)


def test_an_input_that_changes_between_signing_and_removal_is_refused(tmp_path, monkeypatch, planted):
    source, key_ranges = write(tmp_path / "a.jsonl", planted), removal.key_ranges

    def reorder_then(*arguments):
        write(source, planted[::-1])
        return key_ranges(*arguments)

    monkeypatch.setattr(removal, "key_ranges", reorder_then)
    assert "changed since its signatures" in refused(MINHASH, input=source, output=tmp_path / "out", language="en")
    assert records(tmp_path / "out") == []


def test_later_inputs_are_deduplicated_against_stored_signatures_without_the_earlier_text(
    tmp_path, planted, monkeypatch
):
    old, new = write(tmp_path / "old.jsonl", planted[:50]), write(tmp_path / "new.jsonl", planted[50:])
    run(MINHASH, input=[old, new], output=tmp_path / "at once", language="en")
    for name in ("first", "growing"):
        run(MINHASH, input=old, output=tmp_path / name, language="en")
    expected = records(tmp_path / "at once")
    with monkeypatch.context() as patch:
        signed, keys = [], signatures.Signer.keys
        patch.setattr(signatures.Signer, "keys", lambda self, text: signed.append(text) or keys(self, text))
        run(MINHASH, input=[old, new], output=tmp_path / "again", language="en", reuse=tmp_path / "first")
        assert (len(signed), results(tmp_path / "again")) == (52, results(tmp_path / "at once"))
    old.unlink()
    run(MINHASH, input=new, output=tmp_path / "second", language="en", against=tmp_path / "first")
    run(MINHASH, input=new, output=tmp_path / "growing", language="en", append=True)
    later = records(tmp_path / "second")
    assert later == expected[-len(later) :]
    assert ids(records(tmp_path / "first") + later) == ids(records(tmp_path / "growing")) == ids(expected)
    flags = {"input": new, "output": tmp_path / "no", "language": "en", "against": tmp_path / "first"}
    assert "other settings (n_grams: 5 -> 4)" in refused(MINHASH, **flags, n_grams=4)


@pytest.mark.parametrize("changed", [2, 5, 9, 15])
def test_near_duplicates_are_found_at_the_rate_that_the_settings_predict(tmp_path, changed, full):
    rng, pairs, rows = random.Random(changed), 2000 if full else 300, []
    for _ in range(pairs):
        words = rng.sample(WORDS, 54 + changed)
        rows += [{"text": " ".join(words[:54])}, {"text": " ".join(words[changed:])}]
    run(MINHASH, input=write(tmp_path / "a.jsonl", rows), output=tmp_path / "out", language="en")
    similarity = (50 - changed) / (50 + changed)
    predicted = 1 - (1 - similarity**8) ** 14
    found = manifest(tmp_path / "out")["counts"]["rejected"].get("duplicate", 0) / pairs
    print(f"similarity {similarity:.2f}: predicted {predicted:.3f}, found {found:.3f}")
    assert found == pytest.approx(predicted, abs=3.5 * (predicted * (1 - predicted) / pairs) ** 0.5 + 1 / pairs)


def test_signatures_of_another_language_are_refused(tmp_path, planted):
    source = write(tmp_path / "a.jsonl", planted[:2])
    run(MINHASH, input=source, output=tmp_path / "first", language="en")
    message = refused(MINHASH, input=source, output=tmp_path / "no", language="pt", against=tmp_path / "first")
    assert "are for eng_Latn, and cannot match a document in por_Latn" in message


if __name__ == "__main__":
    main(__file__)
