"""The Hub on loopback: repositories with branches, commits and large files, for the real client.

The routes and fields are those that huggingface_hub 2.8 sends and reads, in hf_api.py, _commit_api.py, lfs.py and
file_download.py. Large files travel by Git LFS. Xet, which the client prefers where it can, has no stand-in.
"""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "dummy-token-of-the-fake-hub"
PAGE = 4  # entries in one page of a listing
_API = r"/api/(model|dataset|space)s/([^/]+/[^/]+)"
_WEB = r"/(?:(dataset|space)s/)?([^/]+/[^/]+?)"


class Refusal(Exception):
    """A status, the error code by which the client chooses its exception, and any further headers."""


def is_large(name):
    return name.endswith((".safetensors", ".parquet", ".gz", ".ds", ".bin"))


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass
class Repo:
    private: bool
    trees: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)
    """Each one's commits, the oldest first."""

    def commit(self, branch, files):
        sha = hashlib.sha1(repr((len(self.trees), files)).encode()).hexdigest()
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
        if self.fails(method, unquote(path)):
            raise Refusal(400, "")  # the client would wait and retry a 500
        if method == "PUT":
            assert path == f"/lfs/{sha256(body)}"
            self.large[sha256(body)] = body
            return {}, {}
        if path.endswith("/additional_chat_templates"):  # transformers asks for this folder, which no test has
            raise Refusal(404, "EntryNotFound")
        if path == "/api/validate-yaml":
            return {}, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body), authorized), {}
        for verb, pattern, handler in (
            ("GET", rf"{_API}(?:/revision/([^/]+))?", self._info),
            ("GET", rf"{_API}/refs()", self._refs),
            ("GET", rf"{_API}/tree/([^/]+)", self._tree),
            ("GET", rf"{_API}/commits/([^/]+)", self._commits),
            ("GET", rf"{_WEB}/resolve/(.+)", self._file),
            ("POST", rf"{_API}/branch/([^/]+)", self._branch),
            ("POST", rf"{_API}/preupload/([^/]+)", self._preupload),
            ("POST", rf"{_API}/commit/([^/]+)", self._commit),
            ("POST", rf"{_WEB}\.git/info/lfs/objects/batch()", self._batch),
        ):
            if verb == method.replace("HEAD", "GET") and (match := re.fullmatch(pattern, path)):
                repo = self.repos.get((match[1] or "model", match[2]))
                if repo is None or (repo.private and not authorized):
                    raise Refusal(404, "RepoNotFound")
                if verb == "POST" and not authorized:
                    raise Refusal(403, "")
                found = handler(repo, unquote(match[3] or "main"), body)
                if isinstance(found, list):
                    assert handler != self._tree or query["recursive"] == ["true"]
                    end = int(query.get("cursor", [0])[0]) + PAGE
                    link = {"Link": f'<{self.url}{path}?recursive=true&cursor={end}>; rel="next"'}
                    return found[end - PAGE : end], link if found[end:] else {}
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
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "path": folder, "oid": "0" * 40} for folder in folders]
        for name, content in files.items():
            entries.append({"type": "file", "path": name, "size": len(content), "oid": git_hash(content)})
            if is_large(name):  # git holds only a pointer to it
                pointer = {"oid": sha256(content), "size": len(content), "pointerSize": 130}
                entries[-1] |= {"oid": git_hash(repr(pointer).encode()), "lfs": pointer}
        return entries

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
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_TOKEN_PATH": str(cache / "token")}
        settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}"}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        try:
            with (
                patch.multiple(constants, **settings),
                patch.dict(os.environ, HF_TOKEN=TOKEN),
                patch("transformers.utils.hub._hf_api", None, create=True),  # it keeps the first endpoint that it saw
            ):
                yield hub
        finally:
            server.shutdown()
    assert not faults
