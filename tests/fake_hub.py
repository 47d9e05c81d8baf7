"""The Hub on loopback: repositories with branches, commits and large files, for the real client.

The routes and fields are those that huggingface_hub 2.8 sends and reads, in hf_api.py, _commit_api.py, lfs.py and
file_download.py. Large files travel by Git LFS. Xet, which the client prefers where it can, has no stand-in.

The rate limits and their headers are those of hub-docs' rate-limits.md. The limit on commits and its message are as
users report them. Time passes only while our client waits, so a test meets the real figures and takes no longer.
"""

import base64
import hashlib
import json
import os
import re
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "dummy-token-of-the-fake-hub"
WINDOW, HOUR = 300, 3600
_API = r"/api/(model|dataset|space)s/([^/]+/[^/]+)"
_WEB = r"/(?:(dataset|space)s/)?([^/]+/[^/]+?)"


class Refusal(Exception):
    """A status, the error code by which the client chooses its exception, and any further headers."""


def is_large(name):
    return name.endswith((".safetensors", ".parquet", ".gz", ".ds", ".bin"))


@lru_cache(4096)
def sha256(content):
    return hashlib.sha256(content).hexdigest()


@lru_cache(4096)
def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def entries_in(entries, folder, recursive):
    prefix = folder and f"{folder}/"
    if not (below := [entry for entry in entries if entry["path"].startswith(prefix)]) and folder:
        raise Refusal(404, "EntryNotFound")
    return [entry for entry in below if recursive or "/" not in entry["path"].removeprefix(prefix)]


@dataclass
class Repo:
    private: bool
    trees: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)
    """Each one's commits, the oldest first."""

    def commit(self, branch, files):
        tree = {name: git_hash(content) for name, content in files.items()}
        sha = hashlib.sha1(repr((len(self.trees), tree)).encode()).hexdigest()
        self.trees[sha] = files
        self.branches.setdefault(branch, []).append(sha)
        return sha

    def sha(self, revision):
        if revision not in self.branches and revision not in self.trees:
            raise Refusal(404, "RevisionNotFound")
        return self.branches.get(revision, [revision])[-1]

    def files(self, revision="main"):
        return {name: content for name, content in self.trees[self.sha(revision)].items() if name != ".gitattributes"}


class Hub:
    def __init__(self):
        self.url, self.repos, self.large, self.requests = "", {}, {}, []
        self.fails = lambda method, path: False
        self.page = 1000  # entries of a listing
        self.limits = {"api": 1000, "resolvers": 5000, "commits": 128}  # a free account's
        self.anonymous_limits = {"api": 500, "resolvers": 3000}
        self.now, self.used, self.throttled, self.bytes_sent = 0, Counter(), 0, 0
        self.lock = threading.Lock()

    def sleep(self, seconds):
        self.now += seconds

    def use_up(self, kind):
        """Spend what is left of "api", "resolvers" or "commits", as the user's other jobs would."""
        self.used[kind, True, self.now // (HOUR if kind == "commits" else WINDOW)] = self.limits[kind]

    def admit(self, path, authorized):
        """Count a request, and return its window's headers. Storage, to which large files go, has no limit."""
        if path.startswith("/lfs/"):
            return {}
        kind = "resolvers" if "/resolve/" in path else "api"
        limit, key = (
            (self.limits if authorized else self.anonymous_limits)[kind],
            (kind, authorized, self.now // WINDOW),
        )
        self.used[key] += 1
        headers = {"RateLimit": f'"{kind}";r={max(limit - self.used[key], 0)};t={WINDOW - self.now % WINDOW}'}
        headers["RateLimit-Policy"] = f'"fixed window";"{kind}";q={limit};w={WINDOW}'
        said = "We had to rate limit you." if self.used[key] > limit else None
        if "/commit/" in path and not said:
            self.used[key := ("commits", True, self.now // HOUR)] += 1
            if self.used[key] > (limit := self.limits["commits"]):
                said = f"You have exceeded the rate limit for repository commits ({limit} per hour). "
                said += "You can retry this action in about 1 hour."
        if said:
            self.throttled += 1
            raise Refusal(429, "", headers | {"X-Error-Message": said})
        return headers

    def add(self, name, files=None, kind="model", private=True):
        repo = self.repos[kind, name] = Repo(private)
        first = {".gitattributes": b"*.safetensors filter=lfs\n"}
        repo.commit("main", first)
        if files:
            repo.commit("main", first | files)
        return repo

    def count(self, method, part):
        return sum(sent == method and part in path for sent, path in self.requests)

    def writes(self):
        return [request for request in self.requests if request[0] in ("POST", "PUT")]

    def answer(self, method, target, authorized, body):
        """Return JSON data or bytes, and headers."""
        path, query = urlsplit(target).path, parse_qs(urlsplit(target).query)
        self.requests.append((method, unquote(path)))
        with self.lock:
            window = self.admit(path, authorized)
        found, headers = self._route(method, path, query, authorized, body)
        return found, window | headers

    def _route(self, method, path, query, authorized, body):
        if self.fails(method, unquote(path)):
            raise Refusal(400, "")  # the client would wait and retry a 500
        if method == "PUT":
            assert path == f"/lfs/{sha256(body)}"
            self.large[sha256(body)] = body
            return {}, {}
        if path == "/api/validate-yaml":
            return {}, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body), authorized), {}
        for verb, pattern, handler in (
            ("GET", rf"{_API}(?:/revision/([^/]+))?", self._info),
            ("GET", rf"{_API}/refs()", self._refs),
            ("GET", rf"{_API}/auth-check/write()", lambda *_: {}),
            ("GET", rf"{_API}/tree/([^/]+)(?:/(?P<folder>.+))?", self._tree),
            ("GET", rf"{_API}/commits/([^/]+)", self._commits),
            ("GET", rf"{_WEB}/resolve/(.+)", self._file),
            ("POST", rf"{_API}/paths-info/([^/]+)", self._paths_info),
            ("POST", rf"{_API}/branch/([^/]+)", self._branch),
            ("POST", rf"{_API}/preupload/([^/]+)", self._preupload),
            ("POST", rf"{_API}/commit/([^/]+)", self._commit),
            ("POST", rf"{_WEB}\.git/info/lfs/objects/batch()", self._batch),
        ):
            if verb == method.replace("HEAD", "GET") and (match := re.fullmatch(pattern, path)):
                repo = self.repos.get((match[1] or "model", match[2]))
                if repo is None or (repo.private and not authorized):
                    raise Refusal(404, "RepoNotFound")
                if not authorized and (path.endswith("/write") or (verb == "POST" and handler != self._paths_info)):
                    raise Refusal(403, "")
                found = handler(repo, unquote(match[3] or "main"), body)
                if isinstance(found, list):
                    recursive = query.get("recursive", ["false"])[0].lower()
                    if handler == self._tree:
                        found = entries_in(found, unquote(match["folder"] or ""), recursive == "true")
                    end = int(query.get("cursor", [0])[0]) + self.page
                    link = {"Link": f'<{self.url}{path}?recursive={recursive}&cursor={end}>; rel="next"'}
                    return found[end - self.page : end], link if found[end:] else {}
                return found if isinstance(found, tuple) else (found, {})
        raise AssertionError(f"The client sent {method} {path}, which the fake lacks")

    def _create(self, sent, authorized):
        if not authorized:
            raise Refusal(401, "")
        kind, name = sent.get("type", "model"), f"{sent['organization']}/{sent['name']}"
        if (kind, name) not in self.repos:
            self.add(name, kind=kind, private=sent.get("visibility") == "private")
        return {"url": f"{self.url}/{'' if kind == 'model' else f'{kind}s/'}{name}"}

    def _info(self, repo, revision, body):
        (name,) = [name for (_, name), each in self.repos.items() if each is repo]
        return {"id": name, "private": repo.private, "sha": repo.sha(revision)}

    def _refs(self, repo, _, body):
        heads = [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": repo.sha(name)} for name in repo.branches]
        return {"branches": heads, "converts": [], "tags": []}

    def _commits(self, repo, branch, body):
        commit = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
        return [commit | {"id": sha} for sha in reversed(repo.branches[branch])]

    def _tree(self, repo, revision, body):
        files = repo.trees[repo.sha(revision)]
        folders = sorted({name[: slash.start()] for name in files for slash in re.finditer("/", name)})
        entries = [{"type": "directory", "path": folder, "oid": "0" * 40} for folder in folders]
        for name, content in files.items():
            entries.append({"type": "file", "path": name, "size": len(content), "oid": git_hash(content)})
            if is_large(name):  # git holds only a pointer to it
                pointer = {"oid": sha256(content), "size": len(content), "pointerSize": 130}
                entries[-1] |= {"oid": git_hash(repr(pointer).encode()), "lfs": pointer}
        return entries

    def _paths_info(self, repo, revision, body):
        wanted = parse_qs(body.decode())["paths"]
        return [entry for entry in self._tree(repo, revision, body) if entry["path"] in wanted], {}

    def _file(self, repo, place, body):
        revision, name = place.split("/", 1)
        if (content := repo.trees[repo.sha(revision)].get(name)) is None:
            raise Refusal(404, "EntryNotFound", {"X-Repo-Commit": repo.sha(revision)})  # the client caches the absence
        tag = sha256(content) if is_large(name) else git_hash(content)
        return content, {"ETag": f'"{tag}"', "X-Repo-Commit": repo.sha(revision)}

    def _branch(self, repo, branch, body):
        if branch in repo.branches:
            raise Refusal(409, "")
        repo.branches[branch] = [repo.sha(json.loads(body).get("startingPoint", "main"))]
        return {}

    def _preupload(self, repo, branch, body):
        ignored = repo.files(branch).get(".gitignore", b"").decode().split()
        return {
            "files": [
                {
                    "path": file["path"],
                    "uploadMode": "lfs" if is_large(file["path"]) else "regular",
                    "shouldIgnore": any(fnmatch(file["path"], pattern) for pattern in ignored),
                }
                for file in json.loads(body)["files"]
            ]
        }

    def _batch(self, repo, _, body):
        objects = json.loads(body)["objects"]
        for each in objects:
            if each["oid"] not in self.large:
                each["actions"] = {"upload": {"href": f"{self.url}/lfs/{each['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def _commit(self, repo, branch, body):
        files = dict(repo.trees[repo.sha(branch)])
        for line in map(json.loads, body.splitlines()[1:]):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self.large[value["oid"]]
                )
        sha = repo.commit(branch, files)
        return {"commitUrl": f"{self.url}/owner/name/commit/{sha}", "commitOid": sha}


@contextmanager
def fake_hub(cache):
    """Yield a Hub, which is the only one that the client knows meanwhile."""
    from huggingface_hub import constants

    hub, faults = Hub(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body, status = self.rfile.read(int(self.headers.get("Content-Length", 0))), 200
            try:
                found, headers = hub.answer(
                    self.command, self.path, self.headers.get("Authorization") == f"Bearer {TOKEN}", body
                )
            except Refusal as refusal:
                status, code, *more = refusal.args
                found, headers = {"error": "refused"}, {"X-Error-Code": code} | dict(*more)
            except Exception as fault:
                faults.append(fault)
                status, found, headers = 400, {"error": repr(fault)}, {}
            content = found if isinstance(found, bytes) else json.dumps(found).encode()
            if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                size, start = len(content), int(span[1])
                status, content = 206, content[start : int(span[2] or size) + 1]
                headers = headers | {"Content-Range": f"bytes {start}-{start + len(content) - 1}/{size}"}
            hub.bytes_sent += len(content) * (self.command == "GET" and "/resolve/" in self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server, ExitStack() as stack:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_TOKEN_PATH": str(cache / "token")}
        settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}"}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        if config := sys.modules.get("datasets.config"):  # a test that reads a data set imports it first
            own = {
                "HF_ENDPOINT": hub.url,
                "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            }
            stack.enter_context(patch.multiple(config, HF_HUB_OFFLINE=False, HF_DATASETS_CACHE=cache / "sets", **own))
        try:
            with (
                patch("llm_foundry.shared.utils.hub_limits.sleep", hub.sleep),
                patch.multiple(constants, **settings),
                patch.dict(os.environ, HF_TOKEN=TOKEN),
                patch("transformers.utils.hub._hf_api", None, create=True),  # it keeps the first endpoint that it saw
            ):
                yield hub
        finally:
            server.shutdown()
    assert not faults, faults
