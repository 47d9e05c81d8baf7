"""The stage that tidies conversations and drops the bad ones."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from llm_foundry.data.filters.chat import rules
from llm_foundry.data.filters.chat.tidying import tidy_conversation
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.conversations import list_chats
from llm_foundry.shared.inputs.messages import Message, Messages
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import UnitOutput, map_records, plan_records
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.plots import save_figure
from llm_foundry.shared.tokens.counter import TokenCounter
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.languages import parse_languages


@dataclass(frozen=True)
class ChatFilterOptions:
    """Settings of conversations.py."""

    ALWAYS_RECORDED: ClassVar = ["drop", "language", "remove_system", "tokenizer", "min_length", "max_length"]
    ALWAYS_RECORDED += ["min_score", "score_key"]

    drop: list[str] | None = None
    language: list[str] | None = None
    remove_system: bool = False
    reasoning: str | None = None
    tools: str | None = None
    tokenizer: str | None = None
    min_length: int | None = None
    max_length: int | None = None
    min_score: float | None = None
    score_key: str = "score"


def filter_chats(reading: InputOptions, out: OutputOptions, tasks: TaskOptions, options: ChatFilterOptions) -> None:
    if (options.min_length or options.max_length) and not options.tokenizer:
        raise UserError("--min-length and --max-length need --tokenizer.")
    languages = [code.split("_")[0] for code in parse_languages(options.language or [])]
    if unknown := set(languages) - rules.TRANSLATED_KEYWORDS.keys():
        known = ", ".join(rules.TRANSLATED_KEYWORDS)
        raise UserError(f"No translated keywords are known for {unknown.pop()}, only {known}.")
    counter = TokenCounter.of(options.tokenizer)
    options = replace(options, drop=sorted(set(options.drop or [])), language=languages, tokenizer=None)
    plan = plan_records(out.script, settings_of(options) | counter.settings(), reading, out)
    unit = "tokens" if counter.backend else "words"

    def plot(folder: OutputDir, counts: dict[str, Any]) -> None:
        if lengths := sorted((int(start), count) for start, count in counts.get("lengths", {}).items()):
            with save_figure(folder, "lengths.png") as axes:
                starts, heights = zip(*lengths, strict=True)
                axes.bar(starts, heights, [_get_bin_width(start) for start in starts], align="edge")
                axes.set(xscale="log", xlabel=f"{unit} in a kept conversation", ylabel="conversations")

    process = _ChatFilter(options, counter)
    map_records(plan, process, out, tasks, finish=plot, batched=True, kind="records", length_unit=unit)


def _get_bin_width(length: int) -> int:
    return 1 << max(length.bit_length() - 3, 0)  # four bins to each doubling


def _is_answer(turn: Message) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"] or turn.get("tool_calls"))


@dataclass(frozen=True)
class _ChatFilter:
    options: ChatFilterOptions
    counter: TokenCounter

    def _build_checks(self) -> dict[str, Callable[[Messages], bool]]:
        checks = {
            "unfinished": rules.is_unfinished,
            "bad-fence": rules.has_bad_fence,
            "translated-code": rules.make_keyword_check(self.options.language or list(rules.TRANSLATED_KEYWORDS)),
            "escapes": rules.has_escapes,
            "markers": rules.has_leaked_marker,
            "loops": rules.has_loop,
        }
        return {name: check for name, check in checks.items() if {name, "all"} & set(self.options.drop or [])}

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> dict[str, Any]:
        checks, lengths = self._build_checks(), Counter[str]()
        remove_system, reasoning, tools = self.options.remove_system, self.options.reasoning, self.options.tools
        for record in records:
            assert record.fields is not None  # the reader takes only conversations
            tidy = replace(
                record,
                fields=tidy_conversation(record.fields, remove_system, reasoning, tools),
                metadata=dict(record.metadata),
            )
            tokens = self.counter.note(tidy)
            length = tokens.get("tokens", len(tidy.plain_text().split()))
            # A rejected answer is meant to be bad, so the checks read a pair's chosen one.
            chats = [chat["messages"] for chat in list_chats(tidy.fields or {})]
            reason = self._find_reject_reason(tidy, chats, length)
            if reason := reason or next((name for name, check in checks.items() if check(chats[0])), None):
                output.reject(record, reason.replace("-", "_"))
            else:
                output.write(tidy)
                output.totals.update(tokens)
                lengths[str(max(length - length % _get_bin_width(length), 1))] += 1
        return {"lengths": dict(lengths)}

    def _find_reject_reason(self, record: Record, chats: list[Messages], length: int) -> str | None:
        options, turns = self.options, [turn for messages in chats for turn in messages]
        if not all(any(map(_is_answer, messages)) for messages in chats):
            return "no_answer"
        uses_tools = "tools" in (record.fields or {}) or any(
            turn["role"] == "tool" or "tool_calls" in turn for turn in turns
        )
        if options.tools == "drop" and uses_tools:
            return "tools"
        if length < (options.min_length or 0):
            return "too_short"
        if options.max_length and length > options.max_length:
            return "too_long"
        if options.min_score is None:
            return None
        score = record.number(options.score_key)
        return "no_score" if score is None else "low_score" if score < options.min_score else None
