"""The parts of the agent that need no process: its tools, grading, turns and languages."""

import random
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from babel.numbers import format_decimal

from llm_foundry.shared.utils.errors import UserError
from llm_foundry.synthetic.agents.languages import FOLDER, AgentLanguage, AgentPrompts
from llm_foundry.synthetic.agents.toolbox import PACKAGES, web
from llm_foundry.synthetic.agents.toolbox.algebra import symbolic
from llm_foundry.synthetic.agents.toolbox.files import FileTools
from llm_foundry.synthetic.agents.traces.grading import is_correct
from llm_foundry.synthetic.agents.traces.turns import MARKDOWN, CodeTags, parse_action

from helpers import main, snapshot, write

CODE = CodeTags("<code>", "</code>")


@pytest.fixture
def files(tmp_path):
    write(tmp_path / "work-too/private.txt", b"private")
    (tmp_path / "work").mkdir()
    (tmp_path / "work/link").symlink_to(tmp_path / "work-too")
    (tmp_path / "work/note").symlink_to(tmp_path / "work-too/private.txt")
    (tmp_path / "work/dangling").symlink_to(tmp_path / "work-too/new.txt")
    return FileTools(tmp_path / "work")


def test_file_tools(files):
    files.write_file("a/b.txt", "pão\r\ncafé\ncafé com pão\n")
    files.edit_file("a/../a/b.txt", "com pão", "com leite")
    assert files.read_file("a/b.txt") == "pão\r\ncafé\ncafé com leite\n"
    assert files.list_files("a") == ["b.txt"]
    assert "a/" in files.list_files()
    assert files.find_files("**/*.txt") == ["a/b.txt"]
    assert files.grep("^caf") == ["a/b.txt:2:café", "a/b.txt:3:café com leite"]
    for old, count in (("café", 2), ("chá", 0)):
        with pytest.raises(ValueError, match=f"{count} times"):
            files.edit_file("a/b.txt", old, "x")


@pytest.mark.parametrize(
    "path", ["../work-too/private.txt", "{}/work-too/private.txt", "link/private.txt", "note", "dangling", "link/.."]
)
def test_file_tools_stay_in_their_folder(files, tmp_path, path):
    path, before = path.format(tmp_path), snapshot(tmp_path)
    uses = {files.read_file: [], files.write_file: ["x"], files.edit_file: ["private", "x"], files.list_files: []}
    for tool, arguments in uses.items():
        with pytest.raises(PermissionError, match="outside the working folder"):
            tool(path, *arguments)
    assert snapshot(tmp_path) == before


def test_searches_stay_in_their_folder(files, tmp_path):
    assert files.find_files("*") == files.find_files("link/*") == files.grep("private") == []
    for pattern in ("../*/*", f"{tmp_path}/*/*"):
        with pytest.raises(PermissionError):
            files.grep("private", pattern)


def test_symbolic_is_exact():
    assert symbolic("solve(x^2 - 2, x)") == "[-sqrt(2), sqrt(2)]"
    assert symbolic("0.1 + 1/5") == "3/10"
    assert symbolic("Sum(k, (k, 1, 100))") == "5050"


def test_which_addresses_are_public():
    private = "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 240.0.0.1 :: ::1"
    private += " fe80::1%lo fec0::1 fd00::1 ff0e::1 ::ffff:10.0.0.1 ::ffff:100.64.0.1 64:ff9b::a00:1 2002:a00:1:: host"
    assert not any(map(web.is_public, private.split()))
    assert all(map(web.is_public, ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]))


@contextmanager
def site(pages, host="127.0.0.1", tls=None):
    """Serve each path's headers and body. Yields the port, and the queries that came."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            asked.append(dict(parse_qsl(url.query)))
            headers, body = pages.get(url.path, ({}, b""))
            self.send_response(302 if "Location" in headers else 200 if headers else 404)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer((host, 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port, asked
        server.shutdown()


HTML = {"Content-Type": "text/html; charset=iso-8859-1"}
PAGE = HTML, "<script>hidden()</script><h1>Pão</h1><p>de <b>queijo</b></p>".encode("latin-1")
TOOLS = web.WebTools("br-pt", "pt")


@pytest.fixture
def as_if_public(monkeypatch):
    monkeypatch.setattr(web, "is_public", lambda address: address == "127.0.0.1")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "127.1", "2130706433", "a@127.0.0.1", "[::ffff:127.0.0.1]"])
def test_a_private_host_is_refused_before_any_request(host):
    with site({"/": PAGE}) as (port, asked):
        for scheme in ("http", "https"):
            with pytest.raises(PermissionError, match="not a public address"):
                TOOLS.visit_page(f"{scheme}://{host}:{port}/")
    assert not asked


def test_a_redirect_to_a_private_host_or_a_file_is_refused(as_if_public, tmp_path):
    with site({"/": PAGE}, "127.0.0.2") as (inner, asked):
        targets = {"/in": f"http://127.0.0.2:{inner}/", "/file": write(tmp_path / "a", b"a").as_uri(), "/self": "/self"}
        with site({path: ({"Location": target}, b"") for path, target in targets.items()}) as (port, _):
            for path, message in {"in": "not a public", "file": "not an http", "self": "too often"}.items():
                with pytest.raises((OSError, ValueError), match=message):
                    TOOLS.visit_page(f"http://127.0.0.1:{port}/{path}")
    assert not asked


def test_a_name_is_resolved_once_and_all_its_addresses_count(as_if_public, monkeypatch):
    answers, resolve = [["127.0.0.1"], ["127.0.0.1", "127.0.0.2"]], socket.getaddrinfo

    def changing(host, *rest, **more):
        addresses = answers.pop(0) if host == "changing.test" else [host]
        return [found for address in addresses for found in resolve(address, *rest, **more)]

    monkeypatch.setattr(socket, "getaddrinfo", changing)
    with site({"/": PAGE}) as (port, asked):
        assert "queijo" in TOOLS.visit_page(f"http://changing.test:{port}/")
        with pytest.raises(PermissionError):
            TOOLS.visit_page(f"http://changing.test:{port}/")
    assert len(asked) == 1


def test_https_needs_a_trusted_certificate_for_the_hosts_name(monkeypatch, tmp_path):
    monkeypatch.setattr(web, "is_public", lambda address: address in ("127.0.0.1", "::1"))
    words = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
    subprocess.run([*words.split(), "-addext", "subjectAltName=DNS:localhost"], cwd=tmp_path, check=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with site({"/": PAGE}, tls=tls) as (port, asked):
        with pytest.raises(ssl.SSLCertVerificationError, match=r"self.signed"):
            TOOLS.visit_page(f"https://localhost:{port}/")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
            TOOLS.visit_page(f"https://127.0.0.1:{port}/")
        assert "queijo" in TOOLS.visit_page(f"https://localhost:{port}/")
    assert len(asked) == 1


def test_web_tools(as_if_public, monkeypatch):
    results = b"""<table><tr><td><a href="//duck.test/l/?uddg=https%3A%2F%2Fa.test%2F&amp;rut=1" class='result-link'>A
        </a></td></tr><tr><td class='result-snippet'>About <b>a</b>.</td></tr>
        <tr><td><a href="https://b.test/" class='result-link'>B</a></td></tr></table>"""
    article = {"Content-Type": "application/json"}, b'{"query": {"pages": [{"title": "T", "extract": "Texto."}]}}'
    pages = {"/old": ({"Location": "/p%C3%A3o"}, b""), "/p%C3%A3o": PAGE, "/lite": (HTML, results), "/pt": article}
    pages |= {"/pdf": ({"Content-Type": "application/pdf"}, b"%PDF"), "/large": (HTML, b"a" * 1001)}
    with site(pages) as (port, asked):
        base = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(web, "SEARCH_URL", f"{base}/lite")
        monkeypatch.setattr(web, "WIKIPEDIA_URL", base + "/{edition}")
        monkeypatch.setattr(web, "MAX_BYTES", 1000)
        assert TOOLS.visit_page(f"{base}/old") == TOOLS.visit_page(f"{base}/pão") == "# Pão\n\nde **queijo**"
        assert TOOLS.web_search("pão & café") == [
            {"title": "A", "url": "https://a.test/", "snippet": "About a."},
            {"title": "B", "url": "https://b.test/", "snippet": ""},
        ]
        assert asked[-1] == {"q": "pão & café", "kl": "br-pt"}
        assert TOOLS.wikipedia("pão") == "# T\n\nTexto."
        assert asked[-1]["gsrsearch"] == "pão"
        for path, message in {"pdf": "not text", "large": "larger than", "none": "answered 404"}.items():
            with pytest.raises((OSError, ValueError), match=message):
                TOOLS.visit_page(f"{base}/{path}")


@pytest.mark.parametrize(
    ("answer", "truth", "mark"),
    [
        (" São   PAULO. ", "são paulo", ","),
        ("Sa\u0303o", "São", ","),
        (3.5, "3,5", ","),
        (3.5, "3,5", "."),
        ("3.50", "3,5", ","),
        (1234, "1.234", ","),
        (1.234, "1,234", ","),
        (1234, "1,234", "."),
        ("R$ 1.234,50", 1234.5, ","),
        ("−1 234", -1234.0, "."),
        (0.1 + 0.2, "0,3", ","),
        ("1/2", ".5", "."),
        (4.5, "４．５", "."),
        ("1e3", 1000, "."),
        ("25 %", 25, "."),
        ("১২,৩৪,৫৬৭", 1234567, "."),
        (True, "true", "."),
        (0, 0, "."),
        ([1.0, "A"], '["1", "a"]', "."),
        ({"x": 2.5}, {"x": "2,5"}, ","),
    ],
)
def test_spelling_does_not_make_an_answer_wrong(answer, truth, mark):
    assert is_correct(answer, truth, mark)


@pytest.mark.parametrize(
    ("answer", "truth", "mark"),
    [
        (10, 1, "."),
        ("not 42", 42, "."),
        ("41 or 42", 42, "."),
        (-5, 5, "."),
        (1234, "1.234", "."),
        (1.234, 1234, ","),
        (1.234, "1,234", "."),
        (35, "3,5", "."),
        (123, "1,2,3", "."),
        (22, "2²", "."),
        (12, "1 2", "."),
        (10**20 + 1, str(10**20), "."),
        (3.14, "3.1416", "."),
        (1e-20, 0, "."),
        (True, 1, "."),
        ("$5", "5%", "."),
        ("1/0", 0, "."),
        ("C", "C++", "."),
        ("?", "!", "."),
        ("avó", "avô", ","),
        ("1e999999999", 1, "."),
        ("9" * 5000, 9, "."),
        ([1, 2], [2, 1], "."),
        ([1, 2], [1], "."),
        (1, [1, 2], "."),
    ],
    ids=lambda value: str(value)[:20],
)
def test_near_misses_are_wrong(answer, truth, mark):
    assert not is_correct(answer, truth, mark)


@pytest.mark.parametrize(("locale", "mark"), [("en_US", "."), ("pt_BR", ","), ("pt_PT", ","), ("hi_IN", ".")])
def test_numbers_are_read_as_babel_writes_them(locale, mark):
    rng = random.Random(locale)
    for _ in range(300):
        whole, places = rng.randint(-(10 ** rng.randint(1, 10)), 10 ** rng.randint(1, 10)), rng.randint(0, 3)
        truth = format_decimal(Decimal(whole).scaleb(-places), locale=locale)
        assert is_correct(whole / 10**places, truth, mark), truth
        assert not is_correct((whole + 1) / 10**places, truth, mark), truth


@pytest.mark.parametrize(
    ("reply", "tags", "found"),
    [
        ("So.\n<code>\nf()\n", CODE, ("So.", "f()")),
        ("<code>\n  f()\n  g()\n", CODE, ("", "f()\ng()")),
        ("So.<code>f()</code>It gave 7.<code>g()</code>", CODE, ("So.", "f()")),
        ("So.\n```python\nf()\n```\nIt gave 7.", CODE, ("So.", "f()")),
        ("I use <code> tags.\n<code>\nf()", CODE, ("I use <code> tags.", "f()")),
        ("```python\nprint('</code>')\n```\n```python\ng()\n```", MARKDOWN, ("", "print('</code>')")),
        ("It is 7.\n<tool_response>\n<code>f()</code>", CODE, ("It is 7.", None)),
    ],
)
def test_a_turn_ends_with_its_first_block_of_code(reply, tags, found):
    assert parse_action(reply, tags) == found


def prompts(language, own_file=None):
    values = {"open_tag": "<a>", "close_tag": "</a>", "max_steps": 7, "step_timeout": 9}
    return AgentPrompts(AgentLanguage.load(language, own_file), list(PACKAGES), **values)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_language_describes_every_tool_in_its_own_words(path):
    texts, system = AgentLanguage.load(path.stem, None).texts, prompts(path.stem).fill("system")
    assert all(f"- {key[6:]}(" in system and text in system for key, text in texts.items() if key.startswith("tools."))
    shared = {key for key, text in AgentLanguage.load("en", None).texts.items() if text == texts[key]}
    assert path.stem == "eng_Latn" or shared <= {"prompts.task", "decimal_mark"}


def test_another_language_is_one_more_file(tmp_path):
    with pytest.raises(UserError, match="For deu_Latn, translate one"):
        prompts("de")
    english = (FOLDER / "eng_Latn.toml").read_text()
    german = write(tmp_path / "de.toml", english.replace("Now carry out the plan.", "Führe ihn aus.").encode())
    assert prompts("de", german).fill("proceed") == "Führe ihn aus."
    own = write(tmp_path / "own.toml", b'[prompts]\ntask = "Tarefa: {{ task }}"')
    assert prompts("pt", own).fill("task", "{{ 1 + 1 }} {x}") == "Tarefa: {{ 1 + 1 }} {x}"
    with pytest.raises(UserError, match="lacks: search_region"):
        prompts("de", own)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[prompts]\nsistem = ""', "Did you mean 'prompts.system'"),
        ('[prompts]\nsystem = "{{ steps }}"', "prompts.system: 'steps' is undefined"),
        ('[prompts]\nplan = "{% if"', "prompts.plan"),
        ('[prompts]\nplan = " "', "prompts.plan is empty"),
        ('[prompts]\ntask = "{task}"', "must hold {{ task }}"),
        ('decimal_mark = ";"', "decimal_mark must be"),
        ('wikipedia_edition = "a.test/"', "wikipedia_edition must be"),
        ("search_region = 1", "must be text"),
    ],
)
def test_a_bad_language_file_is_refused(tmp_path, content, message):
    with pytest.raises(UserError) as refusal:
        prompts("en", write(tmp_path / "own.toml", content.encode()))
    assert message in str(refusal.value)


if __name__ == "__main__":
    main(__file__)
