"""judge.py's workflow: two requests for each prompt, one with each reply first.

A reply that is cut off, is empty or fails its --schema loses unasked, and two such replies tie. A row of data/ has
score, label, prompt, replies, forfeits, and `verdicts`, first with the first model as A. A prompt is rejected as
`missing_field` if it lacks a reply, as `unreadable_verdict` if either order has none, or as `too_long`: nothing is
shortened to fit.
"""

from dataclasses import dataclass
from statistics import mean
from typing import Any

from llm_foundry.evals.judging.prompts import PromptReader
from llm_foundry.evals.judging.replies import JudgedReply, ModelReplies
from llm_foundry.evals.judging.verdicts import escape, join_turns, parse_verdict, quote, quote_prompt
from llm_foundry.shared.generation.templates import PromptColumns, fill
from llm_foundry.shared.generation.workflow import ModelHandle, RequestKey, Workflow, WorkflowResult, gather_or_cancel
from llm_foundry.shared.inputs.conversations import SIDES, normalize_keys, read_pair
from llm_foundry.shared.inputs.messages import Messages
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.serving.client import FAILED, RequestFailed
from llm_foundry.shared.utils.errors import BadChat

UNREADABLE = "unreadable_verdict"
_FOR_FIRST_SHOWN = {"A": 1.0, "B": 0.0, "C": 0.5}


@dataclass(frozen=True)
class ReplyPair:
    """A prompt with both models' replies, and people's score for the first if they gave one."""

    prompt: Messages
    replies: list[JudgedReply]
    label: float | None


@dataclass(frozen=True)
class JudgeWorkflow(Workflow):
    """Scores each prompt for the first model: 1 for a win, 0.5 for a tie, as a mean over both orders."""

    template: str
    columns: PromptColumns
    """The template's other placeholders, such as a reference answer."""
    prompts: PromptReader
    sides: list[ModelReplies]
    """Empty if the input is preference pairs."""
    labels: dict[str, float]

    def validate(self, record: Record) -> str | None:
        try:
            self._read_pair(record)
        except BadChat as problem:
            return str(problem.args[1])
        problem_in_template = self.columns.validate(record)
        return problem_in_template and f"for --judge-prompt, {problem_in_template.split('. ')[0]}"

    def _read_pair(self, record: Record) -> ReplyPair:
        if not self.sides:
            try:
                pair = read_pair(normalize_keys(record.fields or {}))
            except BadChat as problem:
                raise BadChat("wrong_fields", f"without --replies, {problem.args[1].split('. ')[0]}") from None
            return ReplyPair(pair["prompt"], [JudgedReply.of(join_turns(pair[side])) for side in SIDES], 1.0)
        prompt, replies = self.prompts.read(record), []
        for side in self.sides:
            if (reply := side.by_id.get(record.id)) is None:
                reason = side.failures.get(record.id)
                raise BadChat("no_reply", f"{side.path.name} has no reply with its id" + f" ({reason})" * bool(reason))
            if reply.prompt.strip() not in join_turns(prompt):
                raise BadChat("no_reply", f"the reply with its id in {side.path.name} answers another prompt")
            replies.append(reply)
        return ReplyPair(prompt, replies, self.labels.get(record.id))

    async def __call__(self, record: Record, model: ModelHandle) -> list[WorkflowResult]:
        pair = self._read_pair(record)
        forfeits = [reply.forfeit for reply in pair.replies]
        verdicts: list[dict[str, Any]] = []
        if any(forfeits):
            scores = [0.5 if all(forfeits) else float(not forfeits[0])]
        else:
            verdicts = await gather_or_cancel(self._ask(record, pair, order, model) for order in (0, 1))
            scores = [verdict["score"] for verdict in verdicts]
        # One order alone would carry the judge's bias for a position. A failure comes first, for --retry-failed.
        reasons = sorted((each["problem"] for each in verdicts if each["score"] is None), key=lambda it: it != FAILED)
        fields = {"score": None if reasons else mean(scores), "label": pair.label, "forfeits": forfeits}
        row = fields | {"verdicts": verdicts, "prompt": pair.prompt, "replies": [each.text for each in pair.replies]}
        own = (record.fields or {}).get("metadata")
        result = Record(record.id, "", dict(own) if isinstance(own, dict) else {}, row)
        result.annotate({"judge": model.name, "labels": "model-labelled"})
        counts = {
            "verdicts": sum("text" in each for each in verdicts),
            "unreadable_verdicts": reasons.count(UNREADABLE),
        }
        return [WorkflowResult(result, reasons[0] if reasons else None, counts=counts)]

    async def _ask(self, record: Record, pair: ReplyPair, order: int, model: ModelHandle) -> dict[str, Any]:
        """Ask with the reply number `order` as A. The score is the first model's in either order."""
        a, b = pair.replies[order].text, pair.replies[1 - order].text
        columns = self.columns.get_values(record)
        values = {name: escape(value) for name, value in columns.items()}
        values |= {"prompt": quote_prompt(pair.prompt), "reply_a": quote("reply_A", a), "reply_b": quote("reply_B", b)}
        messages = [{"role": "user", "content": fill(self.template, values)}]
        try:
            answer = await model.ask(messages, RequestKey(f"order/{order}", order))
        except RequestFailed as failure:
            return {"verdict": None, "score": None, "problem": failure.reason, "error": str(failure)}
        data = "\n".join([join_turns(pair.prompt), a, b, *columns.values()])
        verdict = None if answer.rejection_reason else parse_verdict(answer.text, data)
        said = {"text": answer.text, "reasoning": answer.reasoning} | model.get_provenance(answer)
        if verdict is None:
            return {"verdict": None, "score": None, "problem": UNREADABLE} | said
        score = _FOR_FIRST_SHOWN[verdict]
        return {"verdict": verdict, "score": 1 - score if order else score} | said
