"""Times, and amounts of memory and data, as Slurm writes them and as people do."""

import argparse
import math
import re

_SECONDS = {"m": 60, "min": 60, "h": 3600, "d": 86400}
_MEBIBYTES = {"k": 1 / 1024, "": 1, "m": 1, "g": 1 << 10, "t": 1 << 20}


def parse_duration(text: str) -> int:
    """Return the seconds in `8h`, `90m`, `2d` or any of Slurm's forms, where a bare number is minutes."""
    seconds = 0
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(m|min|h|d)", text.strip().lower()):
        seconds = math.ceil(float(match[1]) * _SECONDS[match[2]])
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip()):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if not seconds:
        raise argparse.ArgumentTypeError(f"'{text}' is not a time, such as 8h, 90m, 2d or 8:00:00")
    return seconds


def format_duration(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    return f"{f'{days}-' if days else ''}{rest // 3600:02d}:{rest // 60 % 60:02d}:{rest % 60:02d}"


def parse_memory(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(?:i?b)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"'{text}' is not an amount of memory with its unit, such as 16G")
    return math.ceil(float(match[1]) * _MEBIBYTES[match[2]])


def format_memory(amount: int) -> str:
    return f"{amount}M" if amount % 1024 else f"{amount // 1024}G"


def parse_token_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmbt]?)", text.strip().lower().replace("_", ""))
    if not match or not (count := round(float(match[1]) * 1000 ** " kmbt".index(match[2] or " "))):
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of tokens, such as 500m or 5.3b")
    return int(count)


def parse_count_or_share(text: str) -> float:
    value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if 0 < value < 1:
        return value
    if value >= 1 and text.isdecimal():
        return int(text)
    raise argparse.ArgumentTypeError(f"'{text}' is neither a number of documents nor a share between 0 and 1")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
