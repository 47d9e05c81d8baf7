"""The stage behind robots.py: sites' saved opt-outs, applied to records that have URLs."""

from dataclasses import dataclass, replace
from typing import Any

from llm_foundry.data.cc.pages.flags import OptOutOptions
from llm_foundry.data.cc.pages.markup import PageMarkup
from llm_foundry.data.cc.pages.opt_outs import OptOutFilter
from llm_foundry.data.cc.pages.site_files import ROBOTS
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.records import get_field
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import UnitOutput, plan_records
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


def apply_robots(
    reading: InputOptions, out: OutputOptions, tasks: TaskOptions, options: OptOutOptions, url_key: str
) -> None:
    opt_outs = OptOutFilter.from_options(options)
    settings = opt_outs.settings() | {"url_key": url_key}
    plan = plan_records(out.script, settings, reading, out, list(map(str, options.robots or [])))

    def work(folder: OutputDir) -> dict[str, Any]:
        each = _CheckUnit(
            opt_outs.with_index(plan, folder, tasks, scan_input=False), url_key, reading, out.keep_rejected
        )
        counts = run_units("check", plan.items, each, folder, tasks)
        if 0 < sum(unit["read"] for unit in counts) == sum(unit.get("without_url", 0) for unit in counts):
            folder.clear_work()  # so that the corrected command needs no --overwrite
            folder.prepare()
            raise UserError(f"No record has a URL in '{url_key}'. Name its field with --url-key.")
        entries = plan.entries(counts)
        if without := entries["counts"].get("without_url"):
            log.warning(f"{without:,} record(s) have no URL in '{url_key}' (--url-key), and are all kept.")
        return {"kind": "records"} | entries

    run_stage(plan.job, out, work)


@dataclass(frozen=True)
class _CheckUnit:
    opt_outs: OptOutFilter
    url_key: str
    reading: InputOptions
    keep_rejected: str

    def __call__(self, unit: Unit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        index = self.opt_outs.index
        assert index
        with UnitOutput(folder, unit.name, self.keep_rejected) as output:
            for record in output.records(unit, self.reading, advance):
                if not (isinstance(url := get_field(record.to_row(), self.url_key), str) and url.strip()):
                    output.totals["without_url"] += 1
                    output.write(record)
                elif reason := self.opt_outs.find_reason(url, PageMarkup("", [])):
                    # Other fields may hold its text as well, such as a title or the HTML.
                    output.reject(replace(record, text="", metadata={"url": url}), reason)
                else:
                    output.totals["without_robots_txt"] += index.find(url, ROBOTS) is None
                    output.write(record)
        return output.counts()
