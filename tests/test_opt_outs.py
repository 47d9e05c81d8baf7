"""Opt-outs from AI training, and the licences that pages declare."""

import gzip
import json
import random
import socket
from urllib.robotparser import RobotFileParser

import pyarrow
import pyarrow.parquet
import pytest

from llm_foundry.data.cc.pages import migration
from llm_foundry.data.cc.pages.flags import AI_USER_AGENTS
from llm_foundry.data.cc.pages.licenses import find_license
from llm_foundry.data.cc.pages.markup import PageMarkup

from helpers import ROOT, cut_short, ids, manifest, records, refused, results, run, snapshot, words_of, write
from web_helpers import CRAWL, LID_MODEL, THRESHOLDS, html, natural, unreliable, warc_record

EXTRACT, FINEWEB2, ROBOTS = "data/cc/extract", "data/cc/fineweb2", "data/cc/robots"
PLAIN = {"lid_model": LID_MODEL, "no_url_filter": True, "language": "pt", "keep_rejected": "all"}
NO_GPT = "User-agent: GPTBot\nDisallow: /\n"
NOAI, TDM, DISALLOWED = "opt_out_noai", "opt_out_tdm", "opt_out_robots_txt"
BY_SA, BY = "https://creativecommons.org/licenses/by-sa/4.0/", "https://creativecommons.org/licenses/by/2.0/"


def page(name, head="", headers="", url=None):
    return warc_record(name, html(natural("pt", name), head), f"Content-Type: text/html\r\n{headers}", url)


def answer(url, body="", status="200 OK", headers="", year=2025):
    """A site's answer for one of its files, as Common Crawl's robotstxt archives hold it."""
    block = f"HTTP/1.1 {status}\r\n{headers}\r\n".encode() + (body if isinstance(body, bytes) else body.encode())
    head = f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Target-URI: {url}\r\nWARC-Date: {year}-07-01T00:00:00Z\r\n"
    return gzip.compress(f"{head}Content-Length: {len(block)}\r\n\r\n".encode() + block + b"\r\n\r\n", mtime=0)


def reasons(out):
    rejected = {row["id"]: row["metadata"]["reason"] for row in records(out, "rejected")}
    return dict.fromkeys(ids(records(out))) | {key: why for key, why in rejected.items() if why != "not_html"}


def check_urls(folder, urls, robots, **flags):
    source = write(folder / "in.jsonl", [{"id": url, "text": "Secret.", "url": url, "title": "Secret"} for url in urls])
    run(ROBOTS, input=source, robots=robots, output=folder / "out", overwrite=True, **flags)
    assert "Secret" not in json.dumps(records(folder / "out", "rejected"))
    return reasons(folder / "out")


@pytest.mark.parametrize("script", [EXTRACT, FINEWEB2])
def test_headers_tags_and_saved_files_are_honoured_by_default_and_no_text_is_stored(tmp_path, monkeypatch, script):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))
    reserve, release = (f'<meta name="tdm-reservation" content="{value}">' for value in "10")
    cases = {
        "header": (NOAI, "", "X-Robots-Tag: noindex\r\nx-robots-tag: otherbot: nofollow,NoAI\r\n"),
        "tag": (NOAI, "<META CONTENT='index, noai' NAME=Robots>"),
        "late tag": (NOAI, '</head><body></body></html><meta name="CCBot" content="noai">'),
        "images only": (None, '<meta name="robots" content="noimageai">', "X-Robots-Tag: noimageai\r\n"),
        "only mentioned": (None, f'<!-- {reserve} --><script>"{reserve}"</script><meta name=keywords content=noai>'),
        "reserved by header": (TDM, "", "TDM-Reservation: 1\r\n"),
        "reserved by tag": (TDM, reserve, "tdm-reservation: 0\r\n"),
        "released by tag": (None, release, "tdm-reservation: 1\r\n"),
        "protocol error": (None, "", "tdm-reservation: 10\r\n"),
        "reserved by file": (TDM, "", "", "https://tdm.org/news/1"),
        "first rule": (None, "", "", "https://tdm.org/news/free.html"),
        "released by header": (None, "", "tdm-reservation: 0\r\n", "https://tdm.org/news/2"),
        "disallowed": (DISALLOWED, release, "", "https://closed.org/a"),
    }
    rules = [{"location": "/*/free.html$", "tdm-reservation": 0}, {"location": "/news/", "tdm-reservation": 1}]
    wet = warc_record("wet", natural("pt", "wet"), url="https://closed.org/b", kind="conversion", identified=None)
    write(tmp_path / "in/a.warc.gz", b"".join(page(name, *case[1:]) for name, case in cases.items()))
    write(tmp_path / "in/a.warc.wet.gz", wet)
    saved = answer("https://tdm.org/.well-known/tdmrep.json", json.dumps(rules))
    write(tmp_path / "in/z.warc.gz", saved + answer("https://closed.org/robots.txt", NO_GPT))
    flags = PLAIN | {"input": tmp_path / "in", "output": (out := tmp_path / "out")}
    if script == FINEWEB2:
        flags["thresholds"] = write(tmp_path / "por_Latn.yml", json.dumps(THRESHOLDS).encode())
    run(script, **flags)
    assert reasons(out) == {name: case[0] for name, case in cases.items()} | {"wet": DISALLOWED}
    stored = b"".join(gzip.decompress(data) for name, data in snapshot(out).items() if name.endswith(".gz")).decode()
    for name, reason in reasons(out).items():
        assert (json.dumps(natural("pt", name), ensure_ascii=False) in stored) == (reason is None)
    assert "of another job" in refused(script, **flags, no_opt_outs=True)
    run(script, **flags, no_opt_outs=True, overwrite=True)
    assert not set(reasons(out).values()) & {NOAI, TDM, DISALLOWED}


def test_an_output_of_the_first_release_keeps_its_pages_until_it_is_overwritten(tmp_path, monkeypatch):
    pages = page("a", headers="X-Robots-Tag: noai\r\n") + page("b", f'<link rel="license" href="{BY}">')
    flags = PLAIN | {"input": write(tmp_path / "a.warc.gz", pages), "output": (out := tmp_path / "out")}
    with monkeypatch.context() as released:
        released.setattr(migration, "has_old_rules", lambda out: True)
        run(EXTRACT, **flags)
    assert "ignores opt-outs" in run(EXTRACT, **flags)
    assert [row["metadata"].get("license") for row in records(out)] == [None, None]
    assert "of another job" in refused(EXTRACT, **flags, robots=write(tmp_path / "a.org.txt", NO_GPT.encode()))
    run(EXTRACT, **flags, overwrite=True)
    assert [(row["id"], row["metadata"]["license"]) for row in records(out)] == [("b", "CC-BY-2.0")]


def test_a_file_in_a_repaired_archive_reaches_finished_units_and_a_later_append(tmp_path):
    write(tmp_path / "in/a.warc.gz", page("a", url="https://closed.org/a") + page("kept"))
    whole = page("b") + answer("https://closed.org/robots.txt", NO_GPT)
    write(tmp_path / "in/b.warc.gz", page("b")[:-20])
    flags = PLAIN | {"input": tmp_path / "in", "output": (out := tmp_path / "out")}
    assert "cut short" in refused(EXTRACT, **flags)
    write(tmp_path / "in/b.warc.gz", whole)
    run(EXTRACT, **flags)
    write(tmp_path / "new.warc.gz", page("c", url="https://closed.org/c"))
    run(EXTRACT, **flags | {"input": tmp_path / "new.warc.gz"}, append=True)
    assert reasons(out) == {"a": DISALLOWED, "kept": None, "b": None, "c": DISALLOWED}


def test_a_group_is_for_the_crawlers_whose_whole_names_it_has(tmp_path):
    closed = ["CCBot/2.0", "Other, ClaudeBot", "Mozilla/5.0 (compatible; GPTBot/1.1)", "gptbot*", "*# all", "CCBot\r#"]
    opened = ["Google", "a", "NotCCBot", "CCBot-News", "Other # not GPTBot", "Xenu *", "*bot", ""]
    expected = {}
    for number, agent in enumerate(closed + opened):
        rules = f"User-agent: GPTBot\nDisallow: /x\n\nUSER-AGENT : {agent}\nUser-agent: Last\nDisallow: /\n"
        write(tmp_path / f"robots/site{number}.org.txt", rules.encode())
        expected[f"https://site{number}.org/page"] = DISALLOWED if agent in closed else None
    assert check_urls(tmp_path, expected, tmp_path / "robots") == expected


def test_common_crawls_robotstxt_archives_are_downloaded_and_read_as_rfc_9309_says(tmp_path):
    def moved(url, target):
        return answer(url, status="301 Moved", headers=f"Location: {target}\r\n")

    wild = "User-agent: *\nDisallow: /*.php$\nDisallow: /ação\nDisallow: /a/\nAllow: /a/open\n"
    answers = [
        answer("https://wild.org/robots.txt", wild),
        answer("https://search.org/robots.txt", "User-agent: Googlebot\nDisallow: /\n"),
        *(
            answer("https://opened.org/robots.txt", status="404 No"),
            answer("https://opened.org/robots.txt", NO_GPT, year=2020),
        ),
        *(
            answer("https://down.org/robots.txt", NO_GPT, year=2020),
            answer("https://down.org/robots.txt", status="503 No"),
        ),
        *(
            moved("https://old.org/robots.txt", "//new.org/en/robots.txt"),
            answer("https://new.org/en/robots.txt", NO_GPT),
        ),
        *(
            moved("http://loop.org/robots.txt", "https://loop.org/robots.txt"),
            moved("https://loop.org/robots.txt", "http://loop.org/robots.txt"),
        ),
        answer(
            "https://www.zipped.org/robots.txt", gzip.compress(NO_GPT.encode()), headers="Content-Encoding: gzip\r\n"
        ),
        answer("https://port.org:8080/robots.txt", NO_GPT),
        answer("https://xn--bcher-kva.de/robots.txt", NO_GPT),
        answer("https://long.org/robots.txt", "User-agent: *\nDisallow: /a\n" + "#\n" * (1 << 18) + "Disallow: /b\n"),
        answer("https://soft.org/.well-known/tdmrep.json", "<html>Not found"),
    ]
    path = f"crawl-data/{CRAWL}/segments/1/robotstxt/a.warc.gz"
    files = {f"crawl-data/{CRAWL}/robotstxt.paths.gz": gzip.compress(path.encode()), path: b"".join(answers)}
    with unreliable(files, lambda path: None) as (server, _):
        run("data/cc/download", crawl=CRAWL, kind="robotstxt", server=server, output=tmp_path / "robots")
    closed = "wild.org/x.php wild.org/a%C3%A7%C3%A3o wild.org/a/1 down.org old.org/a zipped.org/a port.org:8080/a"
    closed += " BÜCHER.de:443/a long.org/a"
    opened = "wild.org/x.php?1 wild.org/a/open/1 wild.org/A/1 sub.wild.org/a/1 search.org/a opened.org/a new.org/a"
    opened += " loop.org/a port.org/a long.org/b soft.org/a [strange/a"
    expected = {f"https://{url}": DISALLOWED for url in closed.split()} | {
        f"https://{url}": None for url in opened.split()
    }
    expected |= {"http://wild.org/a/2": DISALLOWED, "wild.org/a/3": DISALLOWED}
    assert check_urls(tmp_path, expected, tmp_path / "robots") == expected
    found = check_urls(
        tmp_path, ["https://search.org/a", "https://down.org/"], tmp_path / "robots", user_agents="googlebot"
    )
    assert found == {"https://search.org/a": DISALLOWED, "https://down.org/": None}


def test_plain_rules_decide_as_pythons_own_parser_does_at_any_number_of_tasks(tmp_path):
    rng, expected = random.Random(0), {}
    for site in range(60):
        agents = rng.sample(["*", "GPTBot", "ccbot", "Googlebot", "Bingbot"], 3)
        text = "".join(
            f"User-agent: {agent}\nDisallow: {rng.choice(['/', '/a', '/b/', '/c', ''])}\n\n" for agent in agents
        )
        write(tmp_path / f"robots/{site}.warc.gz", answer(f"https://s{site}.org/robots.txt", text))
        (reference := RobotFileParser()).parse(text.splitlines())
        for url in (f"https://s{site}.org/{path}" for path in ("", "ab", "b", "b/1")):
            expected[url] = None if all(reference.can_fetch(agent, url) for agent in AI_USER_AGENTS) else DISALLOWED
    assert check_urls(tmp_path, expected, tmp_path / "robots", tasks=7) == expected
    assert 60 < list(expected.values()).count(None) < 180
    run(ROBOTS, input=tmp_path / "in.jsonl", robots=tmp_path / "robots", output=tmp_path / "one", tasks=1)
    assert results(tmp_path / "one") == results(tmp_path / "out")


def test_a_folder_of_files_as_people_save_them_and_a_change_to_it(tmp_path):
    saved = {"a.org/robots.txt": NO_GPT.encode("utf-8-sig"), "B.org.txt": NO_GPT.upper().encode("utf-16")}
    saved |= {"deep/c.co.uk_robots.txt": NO_GPT.replace("\n", "\r").encode(), "notes.txt": b""}
    saved["d.org/.well-known/tdmrep.json"] = '[{"location": "/", "tdm-reservation": "1"}]'.encode("utf-8-sig")
    for name, content in saved.items():
        write(tmp_path / "robots" / name, content)
    expected = {f"http://{host}/x": DISALLOWED for host in ("a.org", "www.b.org", "c.co.uk")}
    expected |= {"https://d.org/": TDM, "https://e.org/": None}
    assert check_urls(tmp_path, expected, tmp_path / "robots") == expected
    assert manifest(tmp_path / "out")["counts"]["without_robots_txt"] == 1
    flags = {"input": tmp_path / "in.jsonl", "output": tmp_path / "out"}
    moved = (tmp_path / "robots").rename(tmp_path / "moved")
    assert "already finished" in run(ROBOTS, **flags, robots=moved)
    write(moved / "a.org/robots.txt", b"")
    assert "of another job" in refused(ROBOTS, **flags, robots=moved)


def test_a_record_without_a_url_has_no_site_to_opt_out_and_stays(tmp_path):
    rows = [{"id": "book", "text": "A book."}, {"id": "page", "text": "A page.", "url": "https://a.org/1"}]
    robots = write(tmp_path / "robots/a.org/robots.txt", NO_GPT.encode()).parents[1]
    printed = run(ROBOTS, input=write(tmp_path / "in.jsonl", rows), robots=robots, output=tmp_path / "out")
    assert [row["id"] for row in records(tmp_path / "out")] == ["book"] and "1 record(s) have no URL" in printed


def test_mistakes_are_named(tmp_path):
    flags = {
        "input": write(tmp_path / "in.jsonl", [{"text": "A.", "link": "https://a.org/"}]),
        "output": tmp_path / "out",
    }
    good, pages = write(tmp_path / "a.org.txt", NO_GPT.encode()), write(tmp_path / "pages.warc.gz", page("a"))
    cut_short(cut := write(tmp_path / "cut.warc.gz", answer("https://a.org/robots.txt", NO_GPT)))
    assert "no such file" in refused(ROBOTS, **flags, robots=tmp_path / "none")
    assert "HOST/robots.txt" in refused(ROBOTS, **flags, robots=write(tmp_path / "x/robots.txt", NO_GPT.encode()))
    assert "hold no robots.txt" in refused(ROBOTS, **flags, robots=pages)
    assert "cut short" in refused(ROBOTS, **flags, robots=cut)
    assert "one crawler's name" in refused(ROBOTS, **flags, robots=good, user_agents="GPTBot,CCBot")
    assert "contradicts" in refused(EXTRACT, **PLAIN, input=pages, output=tmp_path / "o", robots=good, no_opt_outs=True)
    assert "--url-key" in refused(ROBOTS, **flags, robots=good)
    assert f"{DISALLOWED} 1" in run(ROBOTS, **flags, robots=good, url_key="link")


@pytest.mark.full
def test_slurms_tasks_scan_the_archives_and_use_the_index(cluster, tmp_path):
    pages = [page(host, url=f"https://{host}/") for host in ("a.org", "b.org", "c.org")]
    source = write(tmp_path / "a.warc.gz", b"".join(pages) + answer("https://a.org/robots.txt", NO_GPT))
    robots = write(tmp_path / "robots.warc.gz", answer("https://b.org/robots.txt", NO_GPT))
    words = words_of(**PLAIN, input=source, robots=robots, output=tmp_path / "out", executor="slurm")
    result = cluster.foundry(EXTRACT, *words)
    assert result.returncode == 0, result.stderr
    assert reasons(tmp_path / "out") == {"a.org": DISALLOWED, "b.org": DISALLOWED, "c.org": None}


def test_the_docs_list_the_default_agents():
    assert [agent for agent in AI_USER_AGENTS if f"`{agent}`" not in (ROOT / "docs/crawls.md").read_text()] == []


def link(href, around="footer", words=""):
    return f'<{around}>{words} <a rel="noopener License" href="{href}">licence</a></{around.split()[0]}>'


def json_ld(value):
    return f'<script type="application/ld+json">{json.dumps(value)}</script>'


@pytest.mark.parametrize(
    "markup,expected",
    [
        ('<link rel=license href="//creativecommons.org/licenses/by-sa/3.0/de/deed.en">', "CC-BY-SA-3.0-DE"),
        (link("http://creativecommons.org/licenses/by-nd-nc/1.0/legalcode.pt"), "CC-BY-NC-ND-1.0"),
        (link("https://creativecommons.org/licenses/by/4.0/deed.de", "div class=widget"), "CC-BY-4.0"),
        (link("https://creativecommons.org/publicdomain/zero/1.0/"), "CC0-1.0"),
        ('<meta name="DC.Rights" content="CC BY-NC 4.0">', "CC-BY-NC-4.0"),
        ('<meta name="dc.rights" content="All rights reserved, not CC BY 4.0">', None),
        ('<base href="/en/"><link rel="license" href="legal/terms">', "https://a.org/en/legal/terms"),
        ('<link rel="license" href="javascript:a/b"><link rel="license" href="http://[/">', None),
        (
            json_ld({"@graph": [{"@type": "ImageObject", "license": BY}, {"@type": "NewsArticle", "license": BY_SA}]}),
            "CC-BY-SA-4.0",
        ),
        (json_ld([{"@type": ["WebPage"], "license": {"@id": BY}}]), "CC-BY-2.0"),
        (json_ld({"@type": "Article", "image": {"@type": "CreativeWork", "license": BY}}), None),
        ('<script type="application/ld+json">{"license": ' + "[" * 9000 + "</script>", None),
        (f"<aside>{link(BY, 'figcaption')}</aside>{link(BY_SA)}", "CC-BY-SA-4.0"),
        (link(BY, words="Foto: Ana,"), None),
        (link(BY, 'footer about="a.jpg"'), None),
        (f"<body class=has-sidebar>{link(BY, 'p')}", None),
        (f'<footer><a href="{BY}">licence</a></footer>', None),
        (link(BY) + link(BY_SA), None),
        (f"<!-- {link(BY)} -->", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_pages_own_licence_is_found_and_no_other(markup, expected):
    assert find_license(PageMarkup(markup, []), "https://a.org/x/y") == expected


@pytest.mark.parametrize("extractor", ["trafilatura", "resiliparse"])
def test_a_licence_survives_extraction_and_the_stages_after_it(tmp_path, extractor):
    header = f'Link: <a.css>; rel=preload, <{BY}>; rel="license"; anchor="a.jpg", <{BY_SA}>; rel="license"\r\n'
    pages = page("header", headers=header) + page("tag", f'<link rel="license" href="{BY}">') + page("none")
    thresholds = write(tmp_path / "por_Latn.yml", json.dumps(THRESHOLDS).encode())
    source = write(tmp_path / f"{CRAWL}.warc.gz", pages)
    run(FINEWEB2, **PLAIN, input=source, output=tmp_path / "out", extractor=extractor, thresholds=thresholds)
    run("data/formatting/convert", input=tmp_path / "out", output=tmp_path / "table", format="parquet")
    run("data/formatting/convert", input=tmp_path / "table", output=tmp_path / "again")
    found = [(row["metadata"].get("license"), row["metadata"]["source"]) for row in records(tmp_path / "again")]
    assert found == [("CC-BY-SA-4.0", CRAWL), ("CC-BY-2.0", CRAWL), (None, CRAWL)]


def test_an_abandoned_page_keeps_the_licence_of_its_header(tmp_path):
    deep = page("deep", "<div>" * 2100, f"Link: <{BY}>; rel=license\r\n")
    flags = PLAIN | {"extractor": "resiliparse"}
    run(EXTRACT, **flags, input=write(tmp_path / "a.warc.gz", deep + page("a")), output=tmp_path / "out")
    run(EXTRACT, **flags, input=tmp_path / "out/abandoned/00000.warc.gz", output=tmp_path / "rest", page_seconds=0)
    assert [row["metadata"]["license"] for row in records(tmp_path / "rest")] == ["CC-BY-2.0"]


@pytest.mark.parametrize("flags", [{}, {"parser": "add_uuid"}, {"format": "parquet"}], ids=str)
def test_the_licence_and_source_of_any_input_survive_conversion(tmp_path, flags):
    about = {"license": "CC-BY-4.0", "source": "wiki"}
    row, turns = {"text": "A."} | about, [{"role": "user", "content": "A?"}, {"role": "assistant", "content": "B."}]
    write(tmp_path / "in/a.jsonl", [row, {"text": "B.", "metadata": about}, {"messages": turns} | about])
    write(tmp_path / "in/b.json", json.dumps([row]).encode())
    write(tmp_path / "in/c.csv", b"text;license;source\r\nA.;CC-BY-4.0;wiki\r\n")
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist([row]), tmp_path / "in/d.parquet")
    with pyarrow.ipc.new_file(tmp_path / "in/e.arrow", table.schema) as file:
        file.write_table(table)
    run("data/formatting/convert", input=tmp_path / "in", output=tmp_path / "first", **flags)
    run("data/formatting/convert", input=tmp_path / "first", output=tmp_path / "out")
    found = [row | row["metadata"] for row in records(tmp_path / "out")]
    assert [{key: row[key] for key in about} for row in found] == [about] * 7
