"""The models and dictionaries that some word splitters need, each at one revision.

Left to themselves, Stanza and botok would ask GitHub for the newest in every task, and keep it in the home folder.
The process that the user starts fetches them. A task does so only if it is online and does not see that cache.
"""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line
from llm_foundry.shared.utils.files import get_cache_dir, is_offline
from llm_foundry.shared.words.assignment import SplitterAssignment

GITHUB = "https://raw.githubusercontent.com"
STANZA_REVISION = "v1.15.0"
# The treebank of each language's default model. Stanza's own list of them is a download too, and changes.
STANZA_TREEBANKS = {
    "be": "hse",
    "bxr": "bdt",
    "cop": "scriptorium",
    "cu": "proiel",
    "cy": "ccg",
    "gd": "arcosg",
    "gl": "ctg",
    "gv": "cadhan",
    "hbo": "ptnk",
    "hyw": "armtdp",
    "kk": "ktb",
    "kmr": "mg",
    "lzh": "kyoto",
    "mt": "mudt",
    "myv": "jr",
    "pcm": "nsc",
    "se": "giella",
    "ug": "udt",
    "wo": "wtb",
}
_STANZA_ALIASES = {"se": "sme"}


@dataclass(frozen=True)
class GitHubFiles:
    """Files in one folder of a commit, each with the start of its SHA-256."""

    repository: str
    commit: str
    folder: str
    checksums: dict[str, str]

    @property
    def cached(self) -> Path:
        return get_cache_dir() / f"{self.repository.split('/')[1]}-{self.commit[:7]}"

    def download(self) -> None:
        from llm_foundry.shared.utils.download import download_once

        for name, checksum in self.checksums.items():
            url = f"{GITHUB}/{self.repository}/{self.commit}/{self.folder}/{name}"
            download_once(url, self.cached / name, functools.partial(_check_content, url, checksum))


ON_GITHUB = {
    "Pyidaungsu": GitHubFiles(
        "kaunghtetsan275/pyidaungsu",
        "dfdd72f52e8e2ee034c8490585991314619f7e90",
        "pyidaungsu/model",
        {"tokenizer.crfsuite": "c90a014eae7e789d"},
    ),
    "botok": GitHubFiles(
        "Esukhia/botok-data",
        "334f706a95a339b2a03349806623306a51480210",  # v0.0.2
        "dialect_packs/general",
        {
            "adjustments/rules/rdr_basis.tsv": "8e21ee4f256eb84f",
            "adjustments/words/word.tsv": "9b75018a8267d012",
            "dictionary/rules/rdr_basis.tsv": "810aa48dfbf9501a",
            "dictionary/words/ancient.tsv": "99d66135b8c407ab",
            "dictionary/words/dagdra.tsv": "2b92459225a4a1ce",
            "dictionary/words/exceptions.tsv": "ca0631990ec2faa1",
            "dictionary/words/tsikchen.tsv": "947431c6fbc8e680",
            "dictionary/words/uncompound_lexicon.tsv": "b20f596c1958d8ac",
            "dictionary/words_non_inflected/particles.tsv": "d6e262c64fbc0d69",
        },
    ),
}


def needs_download(splitter: SplitterAssignment) -> bool:
    return splitter.library == "Stanza" or splitter.library in ON_GITHUB


def find_download(splitter: SplitterAssignment) -> Path | None:
    """Return a splitter's model file or folder if it is in the cache. No host is asked."""
    if files := ON_GITHUB.get(splitter.library):
        return files.cached if all((files.cached / name).exists() for name in files.checksums) else None
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(*_locate_stanza_model(splitter.code), revision=STANZA_REVISION)
    return Path(path) if isinstance(path, str) else None


def fetch_download(splitter: SplitterAssignment) -> Path:
    """Return a splitter's model file or folder, after downloading it if it is not in the cache."""
    if path := find_download(splitter):
        return path
    subject = f"The model of the word splitter {splitter}"
    advice = "Run the same command with --download-only where there is a network."
    if is_offline():
        raise UserError(f"{subject} is not in the cache, and HF_HUB_OFFLINE is set. {advice}")
    from huggingface_hub import errors, hf_hub_download

    try:
        if files := ON_GITHUB.get(splitter.library):
            files.download()
            return files.cached
        return Path(hf_hub_download(*_locate_stanza_model(splitter.code), revision=STANZA_REVISION))
    except (FoundryError, errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        raise UserError(f"{subject} could not be downloaded ({first_line(error)}). {advice}") from None


def _locate_stanza_model(code: str) -> tuple[str, str]:
    return f"stanfordnlp/stanza-{_STANZA_ALIASES.get(code, code)}", f"models/tokenize/{STANZA_TREEBANKS[code]}.pt"


def _check_content(url: str, checksum: str, path: Path) -> None:
    if not hashlib.sha256(path.read_bytes()).hexdigest().startswith(checksum):
        raise UserError(f"{url} has a wrong checksum; a proxy may have answered in its place")
