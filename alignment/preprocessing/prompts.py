"""GRPO's examples: a prompt's ids, and its whole record for the rewards."""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow

from llm_foundry.alignment.preprocessing import turns
from llm_foundry.alignment.preprocessing.examples import IDS, EncodedExample, ExampleEncoder
from llm_foundry.alignment.preprocessing.turns import Fields
from llm_foundry.shared.chats.encoder import BadChat
from llm_foundry.shared.inputs.conversations import is_conversation
from llm_foundry.shared.utils.errors import FoundryError


@dataclass
class PromptEncoder(ExampleEncoder):
    """Encodes a prompt, and keeps its record beside the ids."""

    stored_name = "Prompts"
    # JSON text, since records need not share their fields.
    schema = pyarrow.schema({"prompt_ids": IDS, "chat": pyarrow.large_string(), "row": pyarrow.large_string()})
    template_options: dict[str, Any]
    for_gym: bool

    def encode(self, fields: Fields) -> EncodedExample:
        if fields.get("prompt") is not None:
            messages = turns.prepend_system(turns.to_turns(fields["prompt"], "user"), fields)
        elif is_conversation(fields, has_text=False):
            messages = turns.read_conversation(fields)
            messages = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        else:
            raise turns.fields_error(fields, "prompt or messages")
        turns.check_turns(messages)
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise BadChat("wrong_roles", "its prompt does not end with the user's turn")
        if self.for_gym:
            _check_gym_row(fields)
        chat = turns.get_template_fields(fields, messages)
        own = chat["chat_template_kwargs"]
        chat["chat_template_kwargs"] = self.template_options | (own if isinstance(own, dict) else {})
        if len(ids := self.base.chats.prompt(chat)) > self.max_length:
            advice = f"Raise training.max_prompt_length from {self.max_length:,}"
            raise BadChat("too_long", f"it has {len(ids):,} tokens. {advice}")
        columns = {"prompt_ids": ids, "chat": json.dumps(chat), "row": json.dumps(fields)}
        return EncodedExample(columns, turns.get_first_question(messages), len(ids))


def _check_gym_row(fields: Fields) -> None:
    from llm_foundry.alignment.gym.scoring import check_row

    try:
        check_row(fields)
    except (ValueError, FoundryError) as problem:
        raise BadChat("no_gym_row", f"{str(problem).rstrip('.')}. For other prompts, give --reward") from None


def decode_examples(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Turn stored examples into those that the trainer reads."""
    chats, rows = ([json.loads(text) for text in batch[key]] for key in ("chat", "row"))
    return {"prompt": [chat["messages"] for chat in chats], "ids": batch["prompt_ids"], "chat": chats, "row": rows}
