"""Run a recipe, here or as a chain of Slurm jobs. Running it again continues what is unfinished.

python tools/run.py quickstart --output runs/first
python tools/run.py quickstart --output runs/pt --set input=raw/ language=pt --executor slurm
"""

import os
import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.scheduler.submit import load_slurm_profile
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.pipeline import launch
from llm_foundry.tools.pipeline.planning import plan_steps
from llm_foundry.tools.pipeline.recipe import RecipeStep, find_recipe, parse_assignments, read_recipe, select_steps
from llm_foundry.tools.pipeline.run_folder import lock_run
from llm_foundry.tools.pipeline.status import format_statuses, read_statuses


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("recipe", type=flags.local_path, metavar="RECIPE", help="a TOML or YAML file, or a name in tools/recipes/")
    add("--output", type=flags.local_path, required=True, help="the folder in which each step gets its own")
    add("--set", nargs="+", metavar="NAME=VALUE", help="the recipe's variables; a repeated name makes a list")
    add("--preset", metavar="NAME", help="take the variables of the recipe's [presets.NAME]; --set wins")
    add("--until", nargs="+", metavar="STEP", help="run only these steps, and those that they need")
    add("--executor", choices=["local", "slurm"], default="local", help="here, or a job for each step")
    flags.add_cluster_flag(parser)
    flags.add_wait_flag(parser, default=False)
    add("--overwrite", action="store_true", help="replace the outputs of steps that changed")
    add("--keep", nargs="+", metavar="STEP", help="go on with these steps' outputs as they are, even if they changed")
    add("--dry-run", action="store_true", help="print what would run, and on Slurm the job files")
    add("--download-only", action="store_true", help="fetch what the steps need offline, then stop")
    return parser


def steps_of(args: Args) -> list[RecipeStep]:
    given = parse_assignments(args.set or [])
    steps = read_recipe(find_recipe(args.recipe), args.output.absolute(), given, args.preset)
    steps = [step.with_overwrite() for step in steps] if args.overwrite else steps
    return select_steps(steps, args.until) if args.until else steps


@script(build_parser, extra="data,distributed", check=steps_of, own_download=True)
def main(args: Args) -> None:
    on_slurm, root = args.executor == "slurm", args.output.absolute()
    site = load_slurm_profile(args.cluster) if on_slurm else ClusterProfile.load(args.cluster)
    os.environ.update(site.table("export"))  # the caches in which jobs will look
    steps, keep = steps_of(args), args.keep or ()
    if args.download_only:
        launch.download(steps)
    elif args.dry_run:
        pending = (plan := plan_steps(steps, keep)).pending
        for step in steps:
            done = "finished and kept" if step.name in keep else "finished and unchanged"
            print(f"# {step.name}: {step.script.show(step.argv) if step in pending else done}")
            if step.name in plan.changed:
                print(f"#   Its output goes only with --overwrite: {plan.changed[step.name]}")
        if on_slurm:
            launch.print_chain(site, launch.make_run_folder(root, args.command, steps, pending, on_slurm), pending)
    else:
        with lock_run(root):
            plan = plan_steps(steps, keep, check_new=on_slurm)
            if not args.overwrite:
                plan.refuse_changes()
            # Here each step can judge itself when its turn has come. On Slurm, that would cost a wait in the queue.
            pending = plan.pending if on_slurm else [step for step in steps if step.name not in keep]
            run = launch.make_run_folder(root, args.command, steps, pending, on_slurm)
            if on_slurm:
                launch.submit_chain(site, run, pending)
            else:
                run.write()
                for step in pending:
                    launch.run_here(run, step)
        if on_slurm and pending and not args.wait:
            log.info(f"To watch: foundry status {args.output}")
            return
        launch.wait_for_chain(run)
        print(f"\n{format_statuses(found := read_statuses(root))}")
        if any(step.state != "finished" for step in found):
            raise FoundryError(f"{args.output} is not finished.")


if __name__ == "__main__":
    main()
