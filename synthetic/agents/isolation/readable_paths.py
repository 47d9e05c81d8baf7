"""The files outside its folder that an agent's code may read: libraries, and the system's files that they need.

Neither `sys.prefix`, nor `sys.path`, nor /usr is taken whole. An environment may be made in a project's own folder,
PYTHONPATH may name the home folder, and in a container the work may lie in /usr/src.
"""

import mimetypes
import os
import ssl
import sys
import sysconfig
import zoneinfo
from collections.abc import Iterable, Iterator
from pathlib import Path

from llm_foundry.shared.utils.errors import UserError

_SYSTEM = """
/lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/local/lib64 /usr/share /usr/local/share/fonts /var/cache/fontconfig
/etc/ld.so.cache /etc/alternatives /etc/localtime /etc/timezone /etc/os-release /etc/fonts /etc/matplotlibrc
/etc/ssl/certs /etc/ssl/openssl.cnf /etc/pki/tls/certs /etc/pki/tls/openssl.cnf /etc/pki/ca-trust /etc/crypto-policies
/sys/devices/system/cpu /sys/fs/cgroup /dev/zero /dev/random /dev/urandom
"""
_INSTALLED = ("site-packages", "dist-packages")


def find_readable_paths(libraries: Iterable[str]) -> list[str]:
    """Return files and folders, both as they are named and with links resolved. None lies inside another."""
    certificates = ssl.get_default_verify_paths()
    named = [*_SYSTEM.split(), *mimetypes.knownfiles, *zoneinfo.TZPATH, certificates.cafile, certificates.capath]
    found = [*map(Path, filter(None, [*named, *libraries])), *_find_python_libraries(), *_find_shared_libraries()]
    paths = {form for path in found if os.path.exists(path) for form in (Path(os.path.abspath(path)), path.resolve())}
    return sorted(str(path) for path in paths if paths.isdisjoint(path.parents))


def find_parent_folder(path: str | Path, readable: list[str]) -> str | None:
    """Return the readable folder that holds `path`, if any."""
    return next((folder for folder in readable if Path(path).resolve().is_relative_to(folder)), None)


def check_unreadable(private: Iterable[str | Path], readable: list[str]) -> None:
    for path in private:
        if folder := find_parent_folder(path, readable):
            raise UserError(
                f"The agent's code could read {path}, because it must read the libraries in {folder}. Keep your "
                "input, output, working folder and $TMPDIR outside that folder."
            )


def _find_python_libraries() -> Iterator[Path]:
    base = {"base": sys.base_prefix, "platbase": sys.base_exec_prefix}
    yield from (Path(sysconfig.get_path(name, vars=base)) for name in ("stdlib", "platstdlib"))
    for folder in map(Path, sys.path):
        if folder.name in _INSTALLED and os.path.isdir(folder):
            yield folder
            # Spack's views and uv's caches link a package's files into the environment.
            yield from (first.resolve().parent for first in folder.glob("*/__init__.py") if first.resolve() != first)


def _find_shared_libraries() -> Iterator[Path]:
    folders = [Path(prefix, name) for prefix in (sys.base_prefix, sys.base_exec_prefix) for name in ("lib", "lib64")]
    for folder in folders + [Path(each) for each in os.getenv("LD_LIBRARY_PATH", "").split(":") if os.path.isabs(each)]:
        yield from [folder] if folder.name in ("lib", "lib64") else folder.glob("*.so*")
