"""The texts and chats on which an export is checked."""

import random
from typing import Any

from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.records import read_records
from llm_foundry.shared.inputs.units import plan_units
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

_MOST_UNITS, _PASSAGE_CHARS = 64, 1000

# Model-written. They have what split patterns disagree on: marks, joiners, digits, contractions and white space.
BUILT_IN_TEXTS = [
    "The river rises in the hills, and it's 1,234 km long. DON'T swim there: they've measured 19.5 °C!\n\nWhy not?",
    "O rio nasce nas montanhas e deságua no mar. Às 14h30, os pescadores põem-se a caminho (são 250).",
    "Der Fluss ist im Frühling größer als im Herbst. „Wie tief ist er?“, fragte sie.",
    "Река начинается в горах и впадает в море. Το ποτάμι χύνεται στη θάλασσα.",
    "नदी पहाड़ों से निकलती है और समुद्र में मिल जाती है। इसकी लंबाई १२३ किलोमीटर है।",
    "নদীটি পাহাড় থেকে নেমে সমুদ্রে গিয়ে মেশে। ஆறு மலையில் தொடங்கி கடலில் கலக்கிறது.",
    "رودخانه از کوه\u200cها سرچشمه می\u200cگیرد. يَنْبُعُ النَّهْرُ مِنَ الجَبَلِ. ශ්\u200dරී ලංකාවේ ගංගා මුහුදට ගලා යයි.",
    "แม่น้ำไหลจากภูเขาลงสู่ทะเล 这条河从山里流向大海。川は山から海へ流れます。강은 바다로 흐른다.",
    'def area(r):\n\tif r < 0:\r\n        return {"error": "🙂"}  # 3.14159\n \n    return r ** 2   \n',
]
_TURNS = [("system", "Be brief."), ("user", "Olá! 2 + 2?"), ("assistant", "It's 4.\n\nनमस्ते"), ("user", "And 3 + 3?")]
_MESSAGES = [{"role": role, "content": content} for role, content in _TURNS]
CHATS = [_MESSAGES[1:2], _MESSAGES[1:], _MESSAGES]


def read_texts(reading: InputOptions, most_bytes: int) -> dict[str, str]:
    """Return documents by a name for messages: all of them, or else the first ones of units from all over the input."""
    units = plan_units(discover_inputs(reading), reading)
    chosen = sorted(random.Random(0).sample(units, min(len(units), _MOST_UNITS)), key=lambda unit: unit.size)
    texts, left, is_whole = dict[str, str](), most_bytes, len(chosen) == len(units)
    for number, unit in enumerate(chosen):  # small units first, which leave their share to the large ones
        until = left - left // (len(chosen) - number)
        for record in read_records(unit, reading, lambda record, reason: None):  # which warns of each
            if left <= until:
                is_whole = False
                break
            if text := record.plain_text()[: left - until]:
                texts[f"{record.id} of unit {unit.name}" if record.id in texts else record.id] = text
                left -= len(text.encode())
    if not texts:
        raise UserError(f"The input is empty: {', '.join(reading.input)} holds no text.")
    if not is_whole:
        log.info(f"Taking {len(texts):,} documents, a sample of the input.")
    return texts


def cut_passages(texts: list[str], backend: Any, tokens: int, length: int) -> list[str]:
    """Return about `tokens` tokens, from the starts of random documents, in passages of about `length`."""
    chosen = random.Random(0).sample(texts, min(len(texts), tokens // 4))
    joined = "\n\n".join(text[: max(_PASSAGE_CHARS, 8 * tokens // len(chosen))] for text in chosen)
    starts = [start for start, _ in backend.encode(joined, add_special_tokens=False).offsets] + [len(joined)]
    count = min(tokens, len(starts) - 1)
    return [joined[starts[first] : starts[min(first + length, count)]] for first in range(0, count - 1, length)]
