"""Running the project's scripts from a benchmark, in its own process."""


def run(name: str, **flags: object) -> None:
    from llm_foundry.tools.pipeline.scripts import Script

    words: list[object] = []
    for flag, value in flags.items():
        words += [
            f"--{flag.replace('_', '-')}",
            *([] if value is True else value if isinstance(value, list) else [value]),
        ]
    Script(f"{name}.py").run(*words)


def keys(section: str, **values: object) -> list[str]:
    """Return what follows `--set`."""
    return [f"{section}.{key}={value}" for key, value in values.items()]
