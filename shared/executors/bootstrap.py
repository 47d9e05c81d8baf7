"""The entry point of a task on another machine, where this project may not be installed.

Slurm and Hugging Face Jobs run it as: bootstrap.py CODE MODULE PAYLOAD TASKS RANK. An array's index is added to RANK.
Ray is sent the function itself, so that has its own imports.
"""


def run_remote_task(code: str, module: str, payload: str, _data: object, rank: int, world_size: int) -> None:
    """Import `llm_foundry` from `code`, a folder or the URL of a zip file, and call `module.run_task`."""
    import importlib
    import io
    import runpy
    import tempfile
    import zipfile

    if "://" in code:
        import fsspec

        with fsspec.open(code) as file:
            code = tempfile.mkdtemp()
            zipfile.ZipFile(io.BytesIO(file.read())).extractall(code)
    runpy.run_path(f"{code}/shared/checkout.py")
    importlib.import_module(module).run_task(payload, rank, world_size)


if __name__ == "__main__":
    import os
    import sys

    code, module, payload, tasks, rank = sys.argv[1:]
    run_remote_task(code, module, payload, None, int(rank) + int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)), int(tasks))
elif __name__ == "__mp_main__":  # a helper process of the task
    import runpy
    import sys

    runpy.run_path(f"{sys.argv[1]}/shared/checkout.py")
