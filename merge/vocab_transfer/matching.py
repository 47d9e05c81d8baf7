"""Which of a new tokenizer's tokens the model knows already.

Text is matched by its bytes. WordPiece's words count as having a space before them, and its punctuation as having none.
Special tokens are matched by name, and then by role: EOS or [SEP], end of turn, BOS or [CLS], and so on. No old row is
used twice, so that no other token competes with EOS.
"""

from typing import Any

from llm_foundry.shared.chats.encoder import ChatEncoder
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.token_bytes import ByteVocabulary
from llm_foundry.shared.models.tokenizer import serialize_backend

_ROLES = [(role, role) for role in ("bos", "cls", "sep", "mask", "unk", "pad")]
_ROLES += [("bos", "cls"), ("cls", "bos"), ("eos", "sep"), ("sep", "eos")]  # BERT's names for the ends of a text


def match_text(old: ByteVocabulary, new: ByteVocabulary, rows: int) -> dict[int, int]:
    """Map new ids to old ones: markers by their name, and other tokens by their bytes."""
    by_bytes = {content: number for number, content in old.bytes.items() if number < rows}
    matches = {}
    for token, number in sorted(new.ids.items(), key=lambda item: item[1]):
        namesake, content = old.ids.get(token, rows), new.bytes.get(number)
        is_marker = token in old.added and token in new.added
        if namesake < rows and (is_marker or (content is not None and old.bytes.get(namesake) == content)):
            matches[number] = namesake
        elif content in by_bytes:
            matches[number] = by_bytes[content]
    return matches


def match_roles(model: SourceModel, new: Any, matches: dict[int, int]) -> dict[int, int]:
    """Map special tokens that have another name for the same job, such as `</s>` and `<|endoftext|>`.

    No old row is given out twice. A pad token with the row of the old EOS would be generated as often as EOS,
    and would stop nothing.
    """
    old, rows = model.require_tokenizer(), model.layout.vocab_size
    old_turn, new_turn = find_end_of_turn(old), find_end_of_turn(new)
    stops = sorted([old.eos_token_id, *model.stop_ids], key=lambda number: number == old_turn)
    turn = [old_turn] if old_turn in stops else []  # a base model has a template, but has not learnt it
    preferences = [(new.eos_token_id, (turn if new_turn == new.eos_token_id else []) + stops), (new_turn, turn)]
    for new_role, old_role in _ROLES:
        preferences.append((getattr(new, f"{new_role}_token_id"), [getattr(old, f"{old_role}_token_id")]))
    found: dict[int, int] = {}
    taken = set(matches.values())
    for number, candidates in preferences:
        free = [each for each in candidates if each is not None and each < rows and each not in taken]
        if free and number is not None and number not in matches and number not in found:
            found[number] = free[0]
            taken.add(free[0])
    return found


def find_end_of_turn(tokenizer: Any) -> int | None:
    terminator = ChatEncoder.of(tokenizer, serialize_backend(tokenizer), None).probed.terminator
    return int(tokenizer.convert_tokens_to_ids(terminator)) if terminator else None
