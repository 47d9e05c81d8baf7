"""Windows-1252 gives the clean file's result in every reader, and no other encoding is taken for it."""

import gzip
import io
import random

import pytest
from test_inputs import read

from llm_foundry.shared.chats.templates import read_template
from llm_foundry.shared.inputs import units
from llm_foundry.shared.utils.charsets import guess_encoding
from llm_foundry.shared.utils.config import read_config, read_text
from llm_foundry.shared.utils.errors import UserError

from helpers import corpus_texts, jsonl, main, needs_corpus, run, write

# Model-written.
WESTERN = [
    "A população não sabe onde fica a estação nº 3 – custa 5 €.",
    "¿Dónde está el niño? Mañana irá a la montaña.",
    "Il a dit : «\xa0c’est déjà l’été\xa0» près de la forêt.",
    "Die Straße ist „groß“ und führt über fünf Brücken.",
    "Vi åker över sjön när det är sommar.",
    "It’s “fine”—really… said the café’s owner.",
    "De spatiëring beïnvloedt de geïnstalleerde versie.",
    "Non è più possibile, perciò la città resterà così.",
    "Søren Kjær, Anaïs Noël, Niccolò Rossi, Iñaki Muñoz",
    "Käytä komentoa ”exit”.",
]
OTHERS = [
    ("cp1251", "Сегодня в городе идёт дождь."),
    ("cp1251", "The word for and is и in Russian."),
    ("koi8-r", "Сегодня в городе идёт дождь."),
    ("cp1250", "Wczoraj będąc w Łodzi kupiłem książkę."),
    ("cp1250", "Včera večer jsme šli přes řeku do města."),
    ("cp1250", "Az első könyv a hűtő fölött van."),
    ("cp1250", "Această ţară este frumoasă şi liniştită."),
    ("cp1250", "Posuňte obrázky dolů."),
    ("cp1257", "Nepavyko atverti šį failą."),
    ("cp850", "Er is maar één bestand."),
    ("cp1253", "Σήμερα βρέχει στην πόλη."),
    ("cp1254", "Bugün şehirde yağmur yağıyor."),
    ("cp1257", "Šodien pilsētā līst lietus un pūš vējš."),
    ("gbk", "今天城里下雨了。"),
    ("cp932", "今日は町で雨が降っています。"),
    ("mac-roman", WESTERN[0]),
    ("mac-roman", WESTERN[3]),
    ("cp850", "A população não sabe onde fica a estação."),
]


def forms(text):
    return {"a.txt": text, "a.csv": f'text\r\n"{text}"\r\n', "a.jsonl.gz": jsonl([{"text": text}]).decode()}


def saved(path, text, encoding):
    return write(path, gzip.compress(text.encode(encoding)) if path.suffix == ".gz" else text.encode(encoding))


@pytest.mark.parametrize("text", WESTERN, ids=range(len(WESTERN)))
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_every_reader_gives_the_clean_text(tmp_path, text, encoding):
    for name, content in forms(text).items():
        assert read(saved(tmp_path / name, content, encoding))[0][1] == text
    for name, content in {"a [1].TOML": 'a = "{}"\r\n', "a.YML": 'a: "{}"\r\n', "a.json": '{{"a": "{}"}}'}.items():
        assert read_config(saved(tmp_path / name, content.format(text), encoding)) == {"a": text}
    assert read_text(tmp_path / "a.txt") == read_template(str(tmp_path / "a.txt")) == text


@pytest.mark.parametrize(("encoding", "text"), OTHERS, ids=[encoding for encoding, _ in OTHERS])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, text):
    for name, content in forms(text).items():
        with pytest.raises(UserError, match=r"line \d: byte 0x.. .* --encoding"):
            read(saved(tmp_path / name, content, encoding))
        assert read(tmp_path / name, encoding=encoding)[0][1] == text
    with pytest.raises(UserError, match="line 1: this is not UTF-8"):
        read_text(tmp_path / "a.txt")


def test_the_guess_is_announced_and_can_be_forbidden(tmp_path):
    path = saved(tmp_path / "a.txt", f"{WESTERN[0]} Outra.", "cp1252")
    assert "a.txt is not UTF-8, and is read as Windows-1252" in run(
        "data/formatting/convert", input=path, output=tmp_path / "out"
    )
    with pytest.raises(UserError, match="byte 0xE7"):
        read(path, encoding="utf-8")


def test_damaged_utf8_is_never_taken_for_windows_1252():
    rng = random.Random(0)
    for text in [*WESTERN, *(text for _, text in OTHERS[2:])] * 50:
        content, place = text.encode(), rng.randrange(len(text.encode()))
        damage = rng.choice([b"", bytes([rng.randrange(128, 256)])])
        assert guess_encoding(io.BytesIO(content[:place] + damage + content[place + 1 :])) == "utf-8"


@pytest.mark.parametrize(("encoding", "text"), [("utf-8", WESTERN[0]), OTHERS[0]], ids=["utf-8", "cp1251"])
def test_files_of_two_encodings_that_were_joined_are_not_guessed(encoding, text):
    western = f"{WESTERN[0]}\n".encode("cp1252") * 3000
    assert guess_encoding(io.BytesIO(western)) == "cp1252"
    assert guess_encoding(io.BytesIO(western + text.encode(encoding) * 100)) == "utf-8"


def test_all_ranges_of_a_file_share_its_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(units, "UNIT_BYTES", 100)
    texts = ["plain"] * 20 + [WESTERN[0], "é"] * 3
    path = saved(tmp_path / "a.jsonl", jsonl({"text": text} for text in texts).decode(), "cp1252")
    assert [text for _, text, _ in read(path)] == texts


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_blocklist_from_a_spreadsheet(tmp_path, encoding):
    from llm_foundry.data.cc.pages.pipeline import read_blocklist

    path = saved(tmp_path / "list", "Sítios;\r\n\r\nação.example;\r\n", encoding)
    assert read_blocklist(path) == ["ação.example", "www.ação.example"]
    with pytest.raises(UserError, match="line 2: 'oops' is not a domain"):
        read_blocklist(saved(path, "a.example\noops\n", encoding))


@pytest.mark.full
@needs_corpus
@pytest.mark.parametrize("name", ["por_bosque", "por_machado", "deu_pud"])
def test_real_text_is_told_from_its_macintosh_and_dos_forms(name):
    text = "\n".join(corpus_texts(name))
    found = [guess_encoding(io.BytesIO(text.encode(each, "replace"))) for each in ("cp1252", "mac-roman", "cp850")]
    assert found == ["cp1252", "utf-8", "utf-8"]


if __name__ == "__main__":
    main(__file__)
