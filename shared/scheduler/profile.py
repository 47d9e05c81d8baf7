"""Cluster profiles, read by shared/shell/settings.sh, which the jobs themselves use too.

A setting in the environment wins over personal.conf, or the file that LLM_FOUNDRY_PERSONAL names, and that over the
profile. The cluster is the first of: the setting `cluster`; SLURM_CLUSTER_NAME, if it names a profile other than
Marvin's and Bender's; the job's partition (`gpu` means Marvin, and else `a100` or `a40` Bender); SLURM_CLUSTER_NAME if
it is set; the host name. Where Slurm names another site, the partition counts only if the profile lists it, or if the
host name matches too.
"""

import os
import subprocess
from dataclasses import dataclass

from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.install import ROOT

SHELL = ROOT / "shared" / "shell"


@dataclass(frozen=True)
class ClusterProfile:
    """A cluster's settings: its file in shared/clusters/, with the user's own on top."""

    settings: dict[str, str]

    @classmethod
    def load(cls, cluster: str | None) -> "ClusterProfile":
        """Read the profile of that name or path, or that of this machine."""
        reader = subprocess.run(["bash", SHELL / "settings.sh", cluster or ""], capture_output=True)
        if reader.returncode:
            raise UserError(reader.stderr.decode(errors="replace").strip().removeprefix("error: "))
        pairs = (os.fsdecode(pair).partition("=") for pair in reader.stdout.split(b"\0") if pair)
        site = cls({key: value for key, _, value in pairs})
        if site["scheduler"] not in ("slurm", "htcondor"):
            raise UserError(f"The setting scheduler is slurm or htcondor, not '{site['scheduler']}'.")
        return site

    def __getitem__(self, key: str) -> str:
        return self.settings[key]

    def table(self, prefix: str) -> dict[str, str]:
        """Return the settings named `prefix.NAME`, by NAME."""
        named = {key.removeprefix(f"{prefix}."): key for key in self.settings if key.startswith(f"{prefix}.")}
        return {name: self[key] for name, key in sorted(named.items())}

    @property
    def in_containers(self) -> bool:
        return self["needs_container"] == "yes" or bool(self["container_image"])

    def account(self) -> str:
        """Return the account to charge, which is empty where the cluster needs none."""
        account = self["account"] or os.environ.get("SBATCH_ACCOUNT", "")
        if not account and self["needs_account"] == "yes":
            raise UserError(
                f"Jobs on {self['name']} need an account. Write 'account = NAME' into {self['personal']}, "
                "or set LLM_FOUNDRY_ACCOUNT."
            )
        return account
