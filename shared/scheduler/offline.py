"""Commands that need the internet, which a job at a site with `offline = yes` does not have.

They are refused when they are submitted. After a plain sbatch, the job fails with the same reason as it starts.
"""

import argparse
import os
from pathlib import Path

from llm_foundry.shared.utils.errors import UserError


def is_transfer(args: argparse.Namespace) -> bool:
    """Tell whether a command only downloads or uploads, which is work for a login node."""
    return Path(args.script).stem.startswith(("download", "upload"))


def refuse_network_use(args: argparse.Namespace) -> None:
    """Refuse a command that cannot run on an offline node, whatever was fetched for it before."""
    if is_transfer(args):
        need, advice = "needs the internet", "Run it on a login node, without a job."
    elif getattr(args, "crawl", None):
        need, advice = "streams --crawl", "Run data/cc/download.py on a login node, and give its output as --input."
    elif str(getattr(args, "output", "")).startswith("hf://"):
        need, advice = "writes to the Hub", "Write to a folder, and run tools/upload.py on a login node."
    else:
        return
    raise UserError(f"{args.script} {need}, and this cluster's compute nodes are offline (offline = yes). {advice}")


def is_offline_node() -> bool:
    """Tell whether this is a job at such a site, as shared/shell/job.sh found."""
    return os.environ.get("LLM_FOUNDRY_OFFLINE") == "yes" and "SLURM_JOB_ID" in os.environ
