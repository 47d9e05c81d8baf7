"""Adding tokens to a model's tokenizer."""

import json
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GemmaTokenizer, GPT2Tokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers import LlamaTokenizer as Llama2Tokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

from llm_foundry.tokenizer.extension.merges import BOUNDARY, learn_merges

from helpers import corpus_texts, documents, main, manifest, needs_corpus, refused, results, run, write

EXTEND, SMOLLM = "tokenizer/extend", "HuggingFaceTB/SmolLM2-135M-Instruct"
OLD = [row["text"] for row in documents(40)]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
CHAT = [{"role": "user", "content": "The"}, {"role": "assistant", "content": "of the"}]
ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": TEMPLATE}
SPECIAL = ["<unk>", "<s>", "</s>"]
FAMILIES = ["gpt2", "qwen2", "llama3", "llama2", "llama2-legacy", "gemma"]


def new_language(count, seed=0, marks="ािीुे"):
    """Devanagari and Latin words, among numbers, punctuation, and the words of the chat template."""
    rng = random.Random(0)
    words = ["".join(rng.choice("कगतनपमरलसह") + rng.choice([*marks, ""]) for _ in range(1 + n % 3)) for n in range(150)]
    words += ["".join(rng.choices("hjqwxyçã", k=5)) for _ in range(40)] + ["2024", "...", "\n\nassistant", "</s>"] * 3
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=80)) for _ in range(count)]


def random_texts(count):
    rng = random.Random(0)
    anything = [chr(code) for code in range(0, 0x110000, 7) if not 0xD800 <= code < 0xE000]
    near = [*map(chr, (*range(0x100), *range(0x900, 0x980), 0x200C)), *[" "] * 50]
    pools = [anything, near, [*new_language(1)[0].split(" "), *OLD[0].split(), *[" "] * 80]]
    return ["a" + "".join(rng.choices(rng.choice(pools), k=rng.randrange(1, 50))) for _ in range(count)]


def save_texts(path, texts):
    return write(path, [{"text": text} for text in texts])


def train_base(splitter, **settings):
    """A vocabulary and merges that know the old language, and some words that no text here uses."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    unused = [" ".join(word.upper() for word in text.split()[1::2]) for text in OLD]
    backend.train_from_iterator(OLD + unused, trainers.BpeTrainer(vocab_size=900, show_progress=False, **settings))
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def make_base(family, folder):
    """Save a small tokenizer of a family's form."""
    if family in ("gpt2", "qwen2", "llama3"):
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        if family == "gpt2":  # SmolLM2 lacks some bytes
            alphabet = [letter for letter in alphabet if letter not in "Ąñ"]
        first = SPECIAL if family == "gpt2" else []  # the others have them behind the vocabulary
        model = train_base(pre_tokenizers.ByteLevel(False), initial_alphabet=alphabet, special_tokens=first)
    else:
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        splitter = pre_tokenizers.Sequence([pre_tokenizers.Split("\n", "removed"), pre_tokenizers.Metaspace()])
        alphabet = [*map(chr, range(33, 127))]
        model = train_base(splitter, initial_alphabet=alphabet, special_tokens=SPECIAL + fallback)
    classes = {"gpt2": GPT2Tokenizer, "qwen2": Qwen2Tokenizer, "llama2": Llama2Tokenizer, "gemma": GemmaTokenizer}
    if family in classes:
        tokenizer = classes[family](**model, **ROLES, add_bos_token=family in ("llama2", "gemma"))
    elif family == "llama3":
        model["vocab"] |= {"Ġunmerged": 910}  # after a gap in the ids
        model["vocab"] |= {token: 911 + number for number, token in enumerate(SPECIAL)}
        backend = Tokenizer(models.BPE(**model, ignore_merges=True))
        split = pre_tokenizers.Split(Regex(QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 912)])
        backend.decoder = decoders.ByteLevel()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **ROLES)
    else:
        backend = Llama2Tokenizer(**model).backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **ROLES)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)
    return folder


def extend(root, family="gpt2", texts=None, output="out", script=run, **flags):
    """Run the script on a family's tokenizer, and return what it printed."""
    base = root / "base" if (root / "base").exists() else make_base(family, root / "base")
    source = save_texts(root / "new.jsonl", texts or new_language(60))
    if "replay" in flags:
        flags["replay"] = save_texts(root / "old.jsonl", flags["replay"])
    return script(EXTEND, **{"tokenizer": base, "input": source, "add": 200, "output": root / output} | flags)


def load(root, output="out"):
    return AutoTokenizer.from_pretrained(root / "base"), AutoTokenizer.from_pretrained(root / output)


def count_tokens(tokenizer, texts):
    return sum(map(len, tokenizer(texts, add_special_tokens=False).input_ids))


def find_unreachable(tokenizer, tokens):
    """The tokens that merging alone does not make from their own letters."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["model"]["ignore_merges"] = False
    model = Tokenizer.from_str(json.dumps(spec)).model
    return {token for token in tokens if [piece.value for piece in model.tokenize(token)] != [token]}


@pytest.fixture(scope="module", params=[(family, prune) for family in FAMILIES for prune in (0, 100)], ids=str)
def extended(request, tmp_path_factory):
    """The original tokenizer, the extended one, its folder, and how many tokens were to be pruned."""
    root, (family, prune) = tmp_path_factory.mktemp("extended"), request.param
    extend(root, family, repair_split="always", **({"prune": prune, "replay": OLD} if prune else {}))
    return *load(root), root / "out", prune


def test_old_ids_stay_and_new_ones_fill_the_pruned_and_then_follow(extended):
    old, new, folder, prune = extended
    before, after = old.get_vocab().items(), new.get_vocab().items()
    freed, end = {number for _, number in before - after}, max(old.get_vocab().values()) + 1
    assert len(freed) == prune == manifest(folder)["counts"]["pruned_tokens"]
    assert sorted(number for _, number in after - before) == [*sorted(freed), *range(end, end + 200 - prune)]
    assert manifest(folder)["vocab_size"] == end + 200 - prune
    assert (new.added_tokens_decoder, new.special_tokens_map) == (old.added_tokens_decoder, old.special_tokens_map)


def test_old_text_numbers_and_chats_keep_their_ids(extended):
    old, new, *_ = extended
    texts = [*OLD, "In 2024 ... \n\n<think> unmerged", "❤️ it's  \n  (12345)"]
    assert new(texts).input_ids == old(texts).input_ids  # with the post-processor's BOS
    assert new.apply_chat_template(CHAT) == old.apply_chat_template(CHAT)


def test_any_text_round_trips_and_transformers_gives_the_files_ids(extended, full):
    old, new, folder, _ = extended
    plain, normalizer = Tokenizer.from_file(str(folder / "tokenizer.json")), old.backend_tokenizer.normalizer
    for text in [*random_texts(5000 if full else 200), "a\x04\U00040000"]:
        text = normalizer.normalize_str(text) if isinstance(normalizer, normalizers.NFC) else text
        assert new.encode(text) == plain.encode(text).ids
        if "</s>" not in text:  # SentencePiece adds a space after it
            assert new.decode(new.encode(text, add_special_tokens=False)) == text


def test_no_token_is_unreachable(extended):
    old, new, *_ = extended
    assert find_unreachable(new, new.get_vocab()) == find_unreachable(old, old.get_vocab())


def test_the_reported_saving_is_that_of_unseen_text(extended):
    old, new, folder, _ = extended
    unseen, stored = new_language(30, seed=1), manifest(folder)
    saved = 100 - 100 * count_tokens(new, unseen) / count_tokens(old, unseen)
    assert stored["counts"]["tokens_saved_percent"] == pytest.approx(saved, abs=2)
    curve = [(row["added_tokens"], row["tokens_saved_percent"]) for row in stored["savings"]]
    assert [size for size, _ in curve[:4]] == [25, 50, 100, 200]
    assert all(less < more for (_, less), (_, more) in pairwise(curve))
    assert f" {curve[0][1]:.2f} " in (folder / "savings.md").read_text()


@pytest.mark.parametrize("seed", range(8))
def test_each_merge_is_the_most_frequent_pair_of_a_plain_count(seed):
    rng = random.Random(seed)
    words = [(rng.choices(range(3), k=rng.randrange(1, 12)), rng.randrange(1, 5)) for _ in range(30)]
    symbols = np.array([BOUNDARY, *(symbol for word, _ in words for symbol in (*word, BOUNDARY))])
    weights = np.array([0, *(count for word, count in words for _ in range(len(word) + 1))])[:, None]

    def join(word, pair, new):
        joined = []
        for symbol in word:
            joined[-1:] = [new] if (*joined[-1:], symbol) == pair else [*joined[-1:], symbol]
        return joined

    def count_savings():
        savings = Counter()
        for word, count in words:
            for pair in set(pairwise(word)) - {(0, 1)}:
                savings[pair] += count * join(word, pair, -1).count(-1)
        return savings

    merges = learn_merges(symbols, weights, 3, 2, lambda left, right, _: (left, right) != (0, 1))
    for new, (*pair, count) in enumerate(merges, 3):
        savings = count_savings()
        assert count == savings[tuple(pair)] == max(savings.values())
        words = [(join(word, tuple(pair), new), times) for word, times in words]
    assert max(count_savings().values(), default=0) < 2


def test_replay_keeps_old_text_that_the_input_also_holds(tmp_path):
    mixed = [f"{text} {OLD[number % 5]}" for number, text in enumerate(new_language(60))]
    extend(tmp_path, texts=mixed, output="without")
    extend(tmp_path, texts=mixed, replay=OLD[:5] * 4)
    (old, new), (_, careless) = load(tmp_path), load(tmp_path, "without")
    assert count_tokens(careless, OLD[:5]) < count_tokens(old, OLD[:5])
    assert new(OLD[:5]).input_ids == old(OLD[:5]).input_ids
    assert manifest(tmp_path / "out")["counts"]["replay_tokens_kept_percent"] == 100


def test_the_share_of_old_tokens_kept_shows_what_pruning_costs_on_unseen_text(tmp_path):
    replay = [OLD[0], OLD[1].upper(), *OLD[2:10]]  # the second is held out
    extend(tmp_path, replay=replay, prune=200)
    old, new = load(tmp_path)
    assert manifest(tmp_path / "out")["counts"]["replay_tokens_kept_percent"] < 90
    assert new(replay).input_ids == old(replay).input_ids


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "llama3"])
def test_a_pattern_that_cuts_words_is_repaired_by_default_only_if_llama_cpp_knows_the_result(tmp_path, family):
    printed = {mode: extend(tmp_path, family, output=mode, repair_split=mode) for mode in ("never", "always")}
    splitters = [load(tmp_path, mode)[1].backend_tokenizer.pre_tokenizer for mode in printed]
    assert [len(splitter.pre_tokenize_str(" किताब")) > 1 for splitter in splitters] == [True, False]
    cut, whole = (manifest(tmp_path / mode) for mode in printed)
    assert [each["split_pattern"]["repaired"] for each in (cut, whole)] == [False, True]
    offer = f"always, 200 tokens would save {whole['counts']['tokens_saved_percent']:.2f}%"
    assert offer in printed["never"] and offer in (tmp_path / "never/savings.md").read_text()
    is_qwen35 = json.dumps(QWEN35) in (tmp_path / "always/tokenizer.json").read_text()
    is_exportable = "cannot be exported" not in (tmp_path / "always/savings.md").read_text()
    assert is_qwen35 == is_exportable == (family == "qwen2")
    extend(tmp_path, family)
    expected = tmp_path / ("always" if is_exportable else "never")
    assert results(tmp_path / "out")["tokenizer.json"] == results(expected)["tokenizer.json"]


def test_repair_does_nothing_where_no_words_are_cut_and_workers_change_nothing(tmp_path):
    texts = new_language(60, marks="")
    assert "split pattern" not in extend(tmp_path, texts=texts, repair_split="always", workers=1)
    extend(tmp_path, texts=texts, output="plain", workers=2)
    assert results(tmp_path / "out")["tokenizer.json"] == results(tmp_path / "plain")["tokenizer.json"]


def test_too_little_text_gives_fewer_tokens_that_are_each_frequent_enough(tmp_path):
    texts = new_language(20)
    printed = extend(tmp_path, "llama2", texts, add=5000, min_frequency=10)
    old, new = load(tmp_path)
    added = new.get_vocab().keys() - old.get_vocab().keys()
    assert f"only {len(added)} new tokens that occur 10 times" in printed
    assert min("".join(texts).count(token.replace("▁", " ").strip()) for token in added) >= 10
    assert "lower --min-frequency" in extend(tmp_path, min_frequency=10**6, output="none", script=refused)
    assert "too little" in extend(tmp_path, texts=["one passage"], output="none", script=refused)


def test_what_a_text_is_used_for_and_the_tokenizer_are_part_of_the_job(tmp_path):
    extend(tmp_path, replay=OLD)
    assert "already finished" in extend(tmp_path, replay=OLD)
    assert "replay" in extend(tmp_path, input=[tmp_path / "new.jsonl", tmp_path / "old.jsonl"], script=refused)
    write(tmp_path / "base/chat_template.jinja", TEMPLATE + "\n\n")
    assert "tokenizer" in extend(tmp_path, replay=OLD, script=refused)


def test_mistakes_are_refused(tmp_path):
    assert "needs --replay" in extend(tmp_path, prune=5, script=refused)
    assert "at most --add" in extend(tmp_path, prune=201, replay=OLD, script=refused)
    assert "old.jsonl holds no text" in extend(tmp_path, replay=[], script=refused)
    for model in (models.Unigram([("a", 0.0), ("b", 0.0)]), models.WordPiece({"a": 0, "[UNK]": 1})):
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model)).save_pretrained(tmp_path / "other")
        assert f"a {type(model).__name__} model" in extend(tmp_path, tokenizer=tmp_path / "other", script=refused)
    assert not (tmp_path / "out").exists()


def test_the_report_shows_the_curve(tmp_path):
    extend(tmp_path, replay=OLD, output="run/tok")
    run("tools/report", input=tmp_path / "run", output=tmp_path / "report")
    page = (tmp_path / "report/report.html").read_text()
    assert "Tokens saved on held-out text" in page and "With --repair-split always" in page
    assert all(f">{row['tokens_saved_percent']:.2f}<" in page for row in manifest(tmp_path / "run/tok")["savings"])


@needs_corpus
def test_smollm2_saves_half_the_tokens_of_held_out_hindi(tmp_path):
    hindi, english = corpus_texts("hin_pud"), corpus_texts("eng_ewt")[::10]
    source = save_texts(tmp_path / "hindi.jsonl", hindi[:300])
    run(EXTEND, tokenizer=SMOLLM, input=source, add=1000, repair_split="always", output=tmp_path / "out")
    old, new = AutoTokenizer.from_pretrained(SMOLLM), AutoTokenizer.from_pretrained(tmp_path / "out")
    saved = 1 - count_tokens(new, hindi[300:]) / count_tokens(old, hindi[300:])
    print(f"Held-out Hindi needs {saved:.1%} fewer tokens.")
    assert saved >= 0.5
    assert count_tokens(new, english) >= 0.999 * count_tokens(old, english)
    assert not find_unreachable(new, new.get_vocab().keys() - old.get_vocab().keys())
    assert all(new.decode(new.encode(text)) == text for text in random_texts(200))


if __name__ == "__main__":
    main(__file__)
