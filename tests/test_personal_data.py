"""Masking personal data. In the tables, angle quotes mark exactly what must be found."""

import ipaddress
import random
import re

import phonenumbers
import pytest
from datatrove.pipeline import formatters

from llm_foundry.data.filters.fineweb import blocks
from llm_foundry.data.filters.personal.flags import KINDS
from llm_foundry.data.filters.personal.masking import Masker
from llm_foundry.data.filters.personal.phones import find_regions

from helpers import CORPUS, QUALITY, main, manifest, needs_corpus, prose, read_jsonl, records, refused, run, write
from web_helpers import LID_MODEL, THRESHOLDS, html, natural, warc_record

EMAILS = """
Write to ‹ana.silva+news@mail.example.org›, or to ‹O'Brien@Example.Co.Uk›.
連絡先は‹taro.yamada@kaisha.example›です。詳細は‹hanako@kaisha.co.jp›まで.Thanks
请发邮件至‹liwei@gongsi.example›咨询，邮箱‹12345678@example.com›。
ติดต่อที่‹somchai@example.co.th›ได้เลย
문의는‹minsu@example.kr›로 보내세요
メール：‹ｔａｒｏ＠ｅｘａｍｐｌｅ．ｃｏｍ›、‹jiro＠example.com›。
راسلنا على‹ali@example.com›واتصل
כתבו ל-‹dan@example.co.il› היום
Пишите на ‹иван.петров@пример.рф›, ‹ivan.иванов@пример.испытание›.
‹josé.müller@bücher.example›, ‹δοκιμή@παράδειγμα.ελ› and ‹अजय@डाटा.भारत›
请发邮件至‹用户@例子.中国›咨询
連絡先は‹山田@例え.テスト›です。‹info@mail.例え.jp›へ
ติดต่อที่‹สมชาย@ตัวอย่าง.ไทย›ครับ
‹info@xn--e1afmkfd.xn--p1ai›, ‹"john doe"@example.com›, ‹root@[192.0.2.1]› and ‹taro..x.@docomo.example›
<‹bob@example.com›> (‹_bob_@example.com›) mailto:‹bob@example.com›?subject=Hi '‹bob@example.com›'
https://example.com/unsubscribe?email=‹bob@example.com›&list=3
Ask...‹bob@example.com›.Thanks, ‹bob@example.com›Phone, ‹bob@example.con›, ‹bob@mail.info.corp›
‹a@example.com›,‹b@example.com›/‹c@example.com›
npm i lodash@4.17.21 @types/node, logo@2x.png, getty@tty1.service, medium.com/@jane.doe, 5@3.50, me@home
Hola amig@s.Bienvenidos, ‹taro@s.example.ac.jp›
‹john@s.de›, ‹john___doe@example.com›, ‹john___@example.com›, ‹bob@example.com›.jpg, vue@2x.min.js
連絡先は‹山田.太郎@example.jp›です
转发@张三.今天 ありがとう@tanaka.taro
"""
IPS = """
Somebody logged in from ‹93.184.216.34›. Then ‹93.184.216.35›, ‹104.244.142.193› and ‹5.189.134.101›!
‹93.184.216.34› - - [27/Nov/2020:03:22:51] "GET / HTTP/1.1" 200 Chrome/120.0.0.0 Safari/537.36
‹3.5.7.9› - - [27/Nov/2020:03:22:51] "GET /"
http://‹1.2.3.4›/index.html, ‹5.6.7.8›:8080, ‹23.20.0.0›/14, ‹93.184.216.1›-‹93.184.216.254›
Use the DNS server ‹1.1.1.1›, or ‹8.8.8.8›. IP: ‹12.1.2.3›. The IP address of it is ‹4.2.2.2›.
IPアドレスは‹93.184.216.34›です。服务器‹9.1.2.3›，‹９３．１８４．２１６．３４›
IP ‹93.184.216.34›.443 > ‹93.184.216.35›.51234: Flags
‹2606:2800:220:1:248:1893:25c8:1946›, http://[‹2a00:1450:4001::200e›]:80/ and ‹2001:4860:4860::8888›.
::ffff:‹93.184.216.34› and 地址是‹2606:4700::1111›。
Blocked ‹185.1.2.3› and ‹104.16.1.1› today
192.168.0.1, 10.0.0.1, 127.0.0.1, 255.255.255.0, 203.0.113.7, ::1, fe80::1, 2001:db8::7
8.1.1.2. Configuring the DNS server
42.3.1.2 Firefox 115.0.3.1
11.2.3.1 Borrowing maps, as in 6.2.4.1 and (14.3.4.2).
For the DNS server see Section 10.7.1.2. Sections 40.25.4.1 and 40.25.4.2, § 45.2.1.1, 第45.2.1.1节, Seção 44.1.1.1
version 2.6.32.5, v41.2.3.4, Versão 91.0.864.59, kernel 2.6.132.5, linux-2.6.132.5, 2.6.132.5-rc1, 1.0.2.145
R$ 1.234.567.890, 1.234.123.200 €, Rp 12.150.200.250,00, 2.100.200.150 de pesos, 1.210.193.122 Einwohner
1.000.000.000 and 12.234.123.123.123, 1.3.6.1.4.1.311, 31.12.19.30, 30.0.101.1960, 999.1.2.3
12:30:45, 2019:10:12, std::vector, a::b, dead::beef, 00:1a:2b:3c:4d:5e, 2020::12
"""
IBANS = """
IBAN: ‹DE89 3704 0044 0532 0130 00› BIC COBADEFF, IBAN‹GB82WEST12345698765432›.
‹FR14 2004 1010 0505 0001 3M02 606› and ‹BE68 5390 0754 7034› THEN ‹NO9386011117947›, ‹AT 61 1904 3002 3457 3201›
口座は‹de89370400440532013000›です ‹NL91-ABNA-0417-1643-00› ‹NL91\xa0ABNA\xa00417\xa01643\xa000›
DE89 3704 0044 0532 0130 01, XX89 3704 0044 0532 0130 00, DE893704004405320130001, ADE89370400440532013000
"""
CARDS = """
Paid with ‹4111 1111 1111 1111›, ‹5555-5555-5555-4444› and ‹3782 822463 10005›.
‹4012888888881881› 12/27
Card ‹4111 1111 1111 1111› 123
‹4111111111111111›|12|2027|123¶Ana,‹5555555555554444›,03/28,456¶0.4012888888881881,12/25
カード番号は‹３５３０ １１１３ ３３３０ ００００›です。
4111 1111 1111 1112, 1234 5678 9012 3452, 2015 2016 2017 2018, 9780306406157, 1609459200000008
https://example.com/photo/4111111111111111, 0.4111111111111111, 4111111111111111.jpg, $4111111111111111
2019 4111 1111 1111 1111 2020
North 4012 8888 8888 1881¶South 4310 2211 9182 3301
"""
PHONES = {
    "eng_Latn": """
Call ‹(202) 456-1111›, ‹202-456-1414› or ‹1-800-238-5355›. Ours is ‹020 7946 0958›, abroad ‹+44 20 7946 0958›.
‹+49 (0)30 227-0123›, ‹(+48) 22 525 80 00›, ‹0049 30 2270123›, tel:‹+12024561111›, ‹+1.202.456.1111›
My number is ‹415 555 2671›, part 012-345-6789
Phone ‹650 723 1976› 94305 Stanford, fax ‹2024562461›
ISBN 0-306-40615-2, ISBN 978-0-306-40615-7, 0306406152, ISSN 0378-5955, doi:10.1000/0202-456-1111
At 2021-03-04 12:30:45, 1609459200, 20210304123045, 04.03.2021, 03/04/2021 10:15, call on 2021-03-04
From 1999-2004, call 2012 2015, (2019) 123-145, 45(202) 456-1111, pp. 2345-2356
650 723 1976 212 456 1111¶020 7946 0958 120 4456
2024561111 people, $202-456-1111, 202 456 1111, 202,456,1111, +12 345 678, +1 202 456 1111 €, 0.2024561111
Order number 202-456-1111, example.com/202-456-1111, 123-456-7890, Call 000 000 0000
""",
    "deu_Latn": """
Tel. ‹030/226 343-55›, Fax ‹(0341) 6892826›, Wien ‹01 5321234›, ‹0 36 31 / 46 55 08›, ‹0171 2345678›
Er erreichte 12345678 Punkte, Kontakt 08.30 - 12.00 Uhr, Telefon seit 01.02.2003, 01067 Dresden, +34.612.345.678
""",
    "por_Latn": "‹(11) 96123-4567›, telemóvel ‹912 345 678›¶Teve 913 456 789 votos, CPF 123.456.789-09, CEP 01202-001",
    "fra_Latn": "‹01 43 31 80 49›, ‹06.12.34.56.78›, ‹06\xa012\xa034\xa056\xa078›",
    "rus_Cyrl": "‹8 (495) 633-56-33›, ‹8 912 345-67-89›, 8 912 345 678 рублей",
    "jpn_Jpan": "お問い合わせは‹03-5809-2727›まで、‹０９０－１２３４－５６７８›か‹090ー1234ー5678›へ",
    "cmn_Hani": "请拨打‹13123456789›或‹010-63072648›，共13123456780元",
    "fas_Arab": "شماره ‹۰۹۱۲۳۴۵۶۷۸۹› و تلفن ‹۰۲۱-۲۳۴۵۶۷۸۹› در ۱۴۰۰/۰۱/۱۲",
    "hin_Deva": "मोबाइल ‹९८१९६०२१७५›",
    "tha_Thai": "โทร‹081-234-5678›ได้",
}
TABLES = [("emails", "", EMAILS), ("ips", "", IPS), ("ibans", "", IBANS), ("cards", "", CARDS)]
TABLES += [("phones", language, lines) for language, lines in PHONES.items()]
CASES = [
    (kind, language or "eng_Latn", line.replace("¶", "\n"))
    for kind, language, lines in TABLES
    for line in lines.strip().split("\n")
]


def mark(text, language="eng_Latn"):
    for start, end, _ in reversed(Masker(KINDS, language).find(text)):
        text = f"{text[:start]}‹{text[start:end]}›{text[end:]}"
    return text


@pytest.mark.parametrize(("kind", "language", "marked"), CASES, ids=range(len(CASES)))
def test_exactly_the_personal_data_is_found_and_its_switch_leaves_it(kind, language, marked):
    text = re.sub("[‹›]", "", marked)
    assert mark(text, language) == marked
    masked, counts = Masker(KINDS, language).mask(text)
    assert dict(counts) == ({kind: marked.count("‹")} if "‹" in marked else {})
    assert re.fullmatch(".+".join(map(re.escape, re.split("‹.*?›", marked))), masked)
    assert not [found for found in re.findall("‹(.*?)›", marked) if found in masked]
    if kind != "emails":  # whose domain may be an IP address
        assert Masker(KINDS.keys() - {kind}, language).mask(text)[0] == text


def test_random_addresses_are_masked_whole_between_any_scripts():
    rng = random.Random(0)
    sides = ["連絡先は", "请联系", "ติดต่อ", "메일", "Mail: ", "(", "「", "\n", "почта — ", "ایمیل ", ""]
    for _ in range(500):
        letters = rng.choice(["abcxyz019", "aéñßøz7", "абвгд1", "αβγδ"])
        name, domain = (
            [("".join(rng.choices(letters, k=rng.randint(2, 8)))) for _ in range(rng.randint(1, 3))] for _ in "ab"
        )
        address = (
            f"{rng.choice('._-+').join(name)}{rng.choice('@＠')}{'.'.join(domain)}.{rng.choice(['com', 'co.jp', 'рф'])}"
        )
        before, after = rng.choice(sides), rng.choice(["です。", "咨询", "ครับ", "로", ". Then", ")", "」", ""])
        assert mark(before + address + after) == f"{before}‹{address}›{after}"


def test_nearly_all_public_addresses_are_masked_without_any_word_that_announces_them():
    rng = random.Random(0)
    addresses = [each for each in (ipaddress.ip_address(rng.getrandbits(32)) for _ in range(3000)) if each.is_global]
    assert sum("‹" in mark(f"We saw {address} twice.") for address in addresses) > 0.994 * len(addresses)
    assert all(f"‹{address}›" in mark(f"The host {address} failed.") for address in addresses)


def test_each_countrys_example_numbers_are_found_in_the_international_form_and_in_its_languages_national_one():
    forms, checked = phonenumbers.PhoneNumberFormat, 0
    national = {region: language for language in (*PHONES, "spa_Latn", "arb_Arab") for region in find_regions(language)}
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        for kind in (phonenumbers.PhoneNumberType.FIXED_LINE, phonenumbers.PhoneNumberType.MOBILE):
            number = phonenumbers.example_number_for_type(region, kind)
            if number is None or len(str(number.national_number)) < 7:
                continue
            for form in (forms.E164, forms.INTERNATIONAL, *[forms.NATIONAL] * (region in national)):
                written, before = phonenumbers.format_number(number, form), "Tel. " * (form == forms.NATIONAL)
                assert (
                    mark(f"{before}{written}, or write.", national.get(region, "")) == f"{before}‹{written}›, or write."
                )
                checked += 1
    assert checked > 1000


@pytest.mark.parametrize("language", ["eng_Latn", "deu_Latn", "por_Latn", "cmn_Hani"])
def test_random_tables_dates_sums_and_isbns_stay(language):
    rng = random.Random(language)

    def row(digits, gap):
        return gap.join(str(rng.randrange(10 ** (digits - 1), 10**digits)) for _ in range(columns))

    for _ in range(300):
        columns, digits, gap = rng.randint(2, 6), rng.randint(2, 4), rng.choice([" ", "\t", " | "])
        day, month, year, isbn = (
            rng.randint(1, 28),
            rng.randint(1, 12),
            rng.randint(1900, 2030),
            f"{rng.randrange(10**8):09}",
        )
        check = "0123456789X"[sum(place * int(digit) for place, digit in enumerate(isbn, 1)) % 11]
        for text in (
            "\n".join(f"Row {row(digits, gap)}" for _ in range(4)),
            f"{day:02}.{month:02}.{year} {day:02}:{month:02}, {month:02}/{day:02}/{year}, {year}-{month:02}-{day:02}",
            f"{rng.randrange(10**9, 2 * 10**9)}, {rng.randrange(10**12, 2 * 10**12)}, {year}-{year + day}",
            f"{rng.randrange(10**12):,} €".replace(",", rng.choice(",. ")),
            f"{isbn}{check}, {isbn[0]}-{isbn[1:4]}-{isbn[4:]}-{check}",
        ):
            assert mark(text, language) == text


@needs_corpus
def test_sums_and_novels_stay():
    masker = Masker(KINDS, "eng_Latn")
    assert not [row for row in read_jsonl(CORPUS / "eval/gsm8k_test.jsonl.gz") if masker.find(" ".join(row.values()))]
    masker = Masker(KINDS, "por_Latn")
    assert not [row for row in read_jsonl(CORPUS / "text/por_machado.jsonl.gz")[::5] if masker.find(row["text"])]


@pytest.mark.parametrize("piece", ["a", "a.", "1", "1.", "1:", " ", "中"])
def test_a_megabyte_without_a_break_is_read_once(piece):
    """A pattern that tries each start against the rest of the run, as the stock one does, would take hours."""
    text = f"{piece * (1_000_000 // len(piece))}@ ends at "
    assert Masker(KINDS, "deu_Latn").mask(f"{text}ana@site.org")[0] == f"{text}email@example.com"


def test_any_jumble_of_signs_gives_matches_that_lie_apart_within_the_text():
    rng, masker = random.Random(0), Masker(KINDS, "deu_Latn")
    pieces = [
        *'@＠.-:/ ()+[]"\n0１٣a中ー',
        "com",
        "Tel ",
        "030",
        "2270123",
        "DE89",
        "4111",
        "2001:",
        "93.184.",
        "b@c.de",
    ]
    for _ in range(1500):
        text = "".join(rng.choices(pieces, k=rng.randrange(30)))
        places = [0, *(place for start, end, _ in masker.find(text) for place in (start, end)), len(text)]
        assert places == sorted(places), text


def test_the_block_takes_the_stock_arguments_and_agrees_on_plain_addresses():
    text = "Ask ana@site.org, bo@site.org or cy@site.org about 93.184.216.34, 192.168.0.1 and +44 20 7946 0958."
    own = {"email_replacement": "<mail>", "ip_replacement": ("<a>", "<b>"), "only_remove_public_ips": False}
    for settings in ({}, {"remove_emails": False}, {"remove_ips": False}, own):
        assert blocks.PIIFormatter(**settings).format(text) == formatters.PIIFormatter(**settings).format(text) != text


LINE = "Ask ana@site.org or bo@site.org, 93.184.216.34, +44 20 7946 0958, "
LINE += "GB82 WEST 1234 5698 7654 32, 4111-1111-1111-1111."
COUNTS = {"cards": 1, "emails": 2, "ibans": 1, "ips": 1, "phones": 1}


@pytest.mark.parametrize("script", [QUALITY, "data/cc/fineweb2"])
def test_each_script_counts_each_kind_and_has_its_switch(tmp_path, script):
    flags = {"output": tmp_path / "out", "language": "en"}
    if script == QUALITY:
        flags["input"] = write(tmp_path / "a.jsonl", [{"text": f"{prose(0, 20)}\n{LINE}"}])
    else:
        flags["input"] = write(tmp_path / "a.warc.gz", warc_record("page", html(f"{natural('en', 0)}\n{LINE}")))
        lenient = THRESHOLDS | {"max_non_alpha_words_ratio": 0.5, "language_score": 0.3, "dup_n_grams": []}
        flags |= {
            "lid_model": LID_MODEL,
            "no_url_filter": True,
            "thresholds": write(tmp_path / "lenient.json", [lenient]),
        }
    run(script, **flags)
    assert manifest(tmp_path / "out")["counts"]["masked"] == COUNTS
    assert records(tmp_path / "out")[0]["text"].endswith(
        "Ask email@example.com or firstname.lastname@example.org, 22.214.171.124, +00 00 0000 0000, "
        "GB00 0000 0000 0000 0000 00, 0000-0000-0000-0000."
    )
    assert "mask" in refused(script, **flags, no_mask_cards=True)
    for kind, stays in {"cards": "4111-", "emails": "ana@", "ibans": "WEST", "ips": "93.184", "phones": "7946"}.items():
        run(script, **flags, overwrite=True, **{f"no_mask_{kind}": True})
        assert manifest(tmp_path / "out")["counts"]["masked"] == {name: n for name, n in COUNTS.items() if name != kind}
        assert stays in records(tmp_path / "out")[0]["text"]


def test_metadata_is_masked_but_for_what_names_a_document_and_no_placeholder_is_counted_again(tmp_path):
    names = {"URL": "site.org/ana@site.org", "post_id": "4111111111111111", "link": "http://93.184.216.34/a"}
    row = {"text": prose(0, 20), "E-mail": "ana@site.org", "replies": [{"body": LINE, "votes": 3}], **names}
    run(QUALITY, input=write(tmp_path / "a.jsonl", [row]), output=tmp_path / "once", language="en")
    replies = [{"body": Masker(KINDS, "eng_Latn").mask(LINE)[0], "votes": 3}]
    assert records(tmp_path / "once")[0]["metadata"] == {"E-mail": "email@example.com", "replies": replies, **names}
    assert manifest(tmp_path / "once")["counts"]["masked"] == COUNTS | {"emails": 3}
    run(QUALITY, input=tmp_path / "once", output=tmp_path / "twice", language="en")
    assert "masked" not in manifest(tmp_path / "twice")["counts"]


def test_the_report_and_the_card_show_what_was_masked(tmp_path):
    source = write(tmp_path / "a.jsonl", [{"text": f"{prose(0, 20)}\n{LINE}"}])
    run(QUALITY, input=source, output=tmp_path / "run/clean", language="en")
    run("tools/report", input=tmp_path / "run", output=tmp_path / "report")
    page, card = ((tmp_path / "report" / name).read_text() for name in ("report.html", "dataset-card.md"))
    assert "e-mail addresses 2 · public IP addresses 1 · phone numbers 1 · IBANs 1 · card numbers 1" in page
    assert re.search(r"clean +\| e\\?-mail addresses +\| +2", card)


def test_the_tokenizers_example_in_the_report_is_masked(tmp_path):
    source = write(tmp_path / "a.jsonl", [{"text": f"{LINE}\n{prose(0, 200)}"}])
    run("data/formatting/convert", input=source, output=tmp_path / "run/raw")
    run("tokenizer/train_bpe", input=tmp_path / "run/raw", vocab_size=400, output=tmp_path / "run/tok")
    run("tools/report", input=tmp_path / "run", output=tmp_path / "report")
    shown = re.sub("<.*?>", "", (tmp_path / "report/report.html").read_text())
    assert "Ask email@example.com or" in shown and not re.search("ana@|7946|WEST|4111-", shown)


if __name__ == "__main__":
    main(__file__)
