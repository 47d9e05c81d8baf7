"""Takes out of a report what would identify its user: credentials, names, addresses and private paths.

The user's name, groups, account, QOS, home, workspace, checkout and environment become placeholders such as $USER.
Other paths outside the system's folders keep only their last part.
"""

import getpass
import grp
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import redact

# For credentials that are in no variable here, such as the Hub's stored login.
_CREDENTIAL = r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|AKIA)[\w-]{16,}|(?<=Bearer )\S+"
# Also in the summary that a site may add to a log, and in Slurm's list of those who may use a partition.
_ASSIGNED = r"""(?i)((?:token|secret|password|api[_-]?key|account|project)["']?(?:=| *: +)|\buid[ =])\S+"""
_PERMITTED = r"(?<=this partition) \(.*"
_MAIL = r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+"
_IPV4 = r"(?<![\w.])(?!127\.)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)"
_IPV6 = r"(?<![\w:])(?=[\w:]*::|(?:\w+:){7})[\da-f]{4}:[\da-f:]+(?!\w)"
_SYSTEM_FOLDERS = "usr|opt/software|software|etc|dev|proc|sys|lib|lib64|bin"
_PRIVATE_PATH = rf"""(?<![\w/.~-])/(?!(?:{_SYSTEM_FOLDERS})/)(?:[^\s/'":,;]+/)+"""


def anonymize(text: str, site: ClusterProfile, folder: Path) -> str:
    """Return the text with placeholders such as $USER. The names of nodes and partitions stay."""
    places = {"HOME": str(Path.home()), "PWD": os.getcwd(), "WORKSPACE": site["workspace"], "CACHE": site["cache"]}
    places |= {"VENV": sys.prefix, "CHECKOUT": str(ROOT), "PERSONAL_CONF": site["personal"], "REPORT": str(folder)}
    known = {
        form: name
        for name, place in places.items()
        if os.path.isabs(place) and len(Path(place).parts) > 1
        for form in (place, os.path.realpath(place))
    }
    text = re.sub(_ASSIGNED, r"\1***", re.sub(_CREDENTIAL, "***", redact(text)))
    text = re.sub(_PERMITTED, " …", text)
    text = _replace(re.sub(_MAIL, "$MAIL", text), known, r"(?<![\w/.])(?:{})(?![\w-]|\.\w)")
    text = re.sub(f"{_IPV4}|{_IPV6}", "$ADDRESS", re.sub(_PRIVATE_PATH, "…/", text))
    return _replace(text, _list_names(site), r"(?<![^\W_]|\$)(?:{})(?![^\W_])")


def _list_names(site: ClusterProfile) -> dict[str, str]:
    names = {}
    for group in {os.getgid(), *os.getgroups()}:
        with suppress(KeyError):  # a group need not have a name
            names[grp.getgrgid(group).gr_name] = "GROUP"
    accounts = (site["account"], os.environ.get("SBATCH_ACCOUNT", ""))
    return names | {site["qos"]: "QOS"} | dict.fromkeys(accounts, "ACCOUNT") | {getpass.getuser(): "USER"}


def _replace(text: str, placeholders: dict[str, str], pattern: str) -> str:
    longest_first = sorted(filter(None, placeholders), key=len, reverse=True)
    found = re.compile(pattern.format("|".join(map(re.escape, longest_first))))
    return found.sub(lambda match: f"${placeholders[match[0]]}", text)
