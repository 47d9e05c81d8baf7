"""A stage whose --output is a URL. It works in a local folder, which is uploaded at the end, the manifest last.

A marker in the remote `.foundry/uploading/` keeps other jobs out meanwhile.
"""

import json
import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from llm_foundry.shared.stages.manifest import MANIFEST, STATE_DIR, Manifest, parse_manifest
from llm_foundry.shared.stages.versions import FORMAT_VERSION, check_version
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import read_json, write_json
from llm_foundry.shared.utils.hub import Files
from llm_foundry.shared.utils.hub_limits import limit_waiting
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.remote_fs import open_fs, remote_errors

_LEDGER = f"{STATE_DIR}/uploaded.json"  # our names there; without a manifest, readers see an unfinished stage
_CLAIMS = f"{STATE_DIR}/uploading"
_NAME = f"{STATE_DIR}/uploader.json"  # in the working folder


class RemoteFolder:
    """A stage's output on any file system that fsspec can write to."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._system, self._root = open_fs(self.url)

    def _sizes(self) -> dict[str, int]:
        self._system.invalidate_cache()
        with remote_errors(self.url):
            try:
                found = self._system.find(self._root, detail=True)
            except FileNotFoundError:
                return {}
        root = self._root.strip("/")
        return {name.strip("/").removeprefix(f"{root}/"): int(info["size"]) for name, info in found.items()}

    def _read(self, name: str) -> bytes | None:
        with remote_errors(self.url):
            try:
                return bytes(self._system.cat_file(f"{self._root}/{name}"))
            except FileNotFoundError:
                return None

    def read_manifest(self) -> Manifest | None:
        return None if (content := self._read(MANIFEST)) is None else parse_manifest(content, self.url)

    def _ours(self, sizes: dict[str, int]) -> set[str]:
        if _LEDGER not in sizes or not (content := self._read(_LEDGER)):
            return set()
        check_version(ledger := json.loads(content), FORMAT_VERSION, self.url)
        return set(ledger["names"]) & sizes.keys()

    def read_state(self) -> tuple[Manifest | None, dict[str, int]]:
        """Return the manifest, if there is one, and the files' sizes. Refuses what an upload would destroy."""
        sizes = self._sizes()
        manifest = self.read_manifest() if MANIFEST in sizes else None
        ours = self._ours(sizes) | ({MANIFEST, *manifest["files"]} if manifest else set())
        if foreign := [name for name in sizes.keys() - ours if name.split("/")[0] in (MANIFEST, "data", "rejected")]:
            raise UserError(f"{self.url}/{foreign[0]} is in the way, and this project did not write it.")
        return manifest, sizes

    def check_writable(self) -> None:
        """Find a missing bucket or permission before the work, and not after it."""
        self._write(f"{STATE_DIR}/probe", b"")
        self._system.rm_file(f"{self._root}/{STATE_DIR}/probe")

    def _write(self, name: str, content: bytes | Path) -> None:
        with remote_errors(self.url, "written to"):
            target = f"{self._root}/{name}"
            if "file" in self._system.protocol or "sftp" in self._system.protocol:  # object stores have no folders
                self._system.makedirs(target.rsplit("/", 1)[0], exist_ok=True)
            if isinstance(content, Path):
                self._system.put_file(str(content), target)
            else:
                self._system.pipe_file(target, content)

    def _change(self, files: Files, removed: Sequence[str] = ()) -> None:
        """Write files, and then remove others."""
        with show_progress("upload", len(files)) if len(files) > 1 else nullcontext(lambda _: None) as report:
            for number, (name, content) in enumerate(files.items(), 1):
                self._write(name, content)
                report(number)
        for name in removed:
            self._system.rm_file(f"{self._root}/{name}")

    @contextmanager
    def lock_for_upload(self, root: Path) -> Iterator[None]:
        """Keep other jobs from uploading, given the lock of the working folder `root`.

        Each job leaves a claim and then looks for others', which needs no atomic operation of the store. A claim is
        named after the working folder, so the job that continues a killed upload finds its own.
        """
        if not (root / _NAME).exists():
            write_json(root / _NAME, f"{socket.gethostname()}-{uuid.uuid4().hex}")
        claim, has_failed = f"{_CLAIMS}/{read_json(root / _NAME)}", True
        self._change({claim: b""})
        try:
            if others := [name for name in self._sizes() if name.startswith(_CLAIMS) and name != claim]:
                raise UserError(
                    f"Another job is uploading to {self.url}. Wait for it. If it was killed, run its command again "
                    f"where it ran, or delete {self.url}/{others[0]}."
                )
            yield
            has_failed = False
        finally:
            # Each store has errors of its own, and an upload's is the one to report, at once.
            with suppress(Exception), limit_waiting(0) if has_failed else nullcontext():
                self._change({}, [claim])

    def upload(self, root: Path, manifest: Manifest) -> None:
        """Upload a finished folder."""
        earlier, sizes = self.read_state()
        names = [*manifest["files"], *(name for name in manifest["logs"] if (root / name).exists())]
        stale = self._ours(sizes) | (sizes.keys() & earlier["files"] if earlier else set())
        ledger = json.dumps({"format_version": FORMAT_VERSION, "names": sorted({*names, *stale})}).encode()
        self._change({_LEDGER: ledger}, [*([MANIFEST] if earlier else []), *stale.difference(names)])
        self._change({name: root / name for name in names})
        self._change({MANIFEST: root / MANIFEST})
        log.info(f"Uploaded {self.url}")
