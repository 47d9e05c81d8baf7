"""The first thing that a task runs on another machine, where this project may not be installed.

It is loaded by path, so that dill and cloudpickle send the function itself instead of its name.
"""


def arrive(code: str, module: str, parcel: str, data: object, rank: int, world_size: int) -> None:
    """Make `llm_foundry` mean `code`, a folder or the URL of a zip file, and let `module` run the task."""
    import importlib
    import io
    import runpy
    import tempfile
    import zipfile

    import fsspec

    if "://" in code:
        with fsspec.open(code) as file:
            code = tempfile.mkdtemp()
            zipfile.ZipFile(io.BytesIO(file.read())).extractall(code)
    runpy.run_path(f"{code}/shared/checkout.py")
    importlib.import_module(module).run_task(parcel, rank, world_size)
