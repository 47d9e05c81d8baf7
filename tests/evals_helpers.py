"""Small benchmarks, and rows in the published schema of each that a suite names. All text here is model-written."""

import json
import random
from pathlib import Path

from helpers import WORDS, documents, read_jsonl, run, write

RUN, REPORT = "evals/run", "evals/report"


def quiz(count, seed=0):
    rng = random.Random(f"quiz/{seed}")
    return [
        {"question": f"The {rng.choice(WORDS)} of", "choices": rng.sample(WORDS, 4), "answer": rng.randrange(4)}
        for _ in range(count)
    ]


def own_benchmarks(folder, count=8):
    """A folder for --include-path with `quiz`, `prose` and `recall`."""
    write(folder / "quiz.jsonl", quiz(count))
    write(folder / "prose.jsonl", documents(4, "held out", 1))
    write(folder / "recall.jsonl", [{"question": f"The {word}", "answer": "of"} for word in WORDS[:3]])
    return folder


def definition(folder, name, rows, **keys):
    """Write a task in the harness's own terms. JSON is YAML."""
    data = {"data_files": {"test": str(write(folder / f"data/{name}.jsonl", rows))}, "cache_dir": str(folder / ".c")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "test"}
    return write(folder / f"{name}.yaml", json.dumps(task | keys).encode())


CHOICE = {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_target": "answer"}
CHOICE["doc_to_choice"] = "choices"


def planned(**flags):
    printed = run(RUN, **flags, dry_run=True)
    return json.loads(printed[printed.index("{") :])


def scores(output):
    return {(row["model"], row["step"], row["task"], row["metric"]): row for row in read_jsonl(output / "scores.jsonl")}


def result_of(output, task):
    (key,) = {row["result"] for row in scores(output).values() if row["task"] == task}
    return json.loads((output / f"results/{key}.json").read_text()), read_jsonl(output / f"results/{key}.jsonl.gz")


# For each data set: its splits, and a function of a row's number and language. Its second choice is always the right
# one, except where there are classes.

SAYINGS = {
    "pt": ["O gato bebe leite", "A chuva molha a rua", "O sol nasce cedo", "A porta ficou aberta"],
    "hi": ["बिल्ली दूध पीती है", "बारिश हो रही है", "सूरज जल्दी उगता है", "दरवाज़ा खुला है"],
    "bn": ["বিড়াল দুধ খায়", "বৃষ্টি পড়ছে", "সূর্য ভোরে ওঠে", "দরজা খোলা আছে"],
}
THREE = ("train", "validation", "test")


def _lettered(said, count):
    return {"text": [*said, said[0][::-1]][:count], "label": list("ABCDE"[:count])}


def _options(said):
    return {f"option_{letter}": text for letter, text in zip("abcd", said, strict=True)}


def _numbered(name, said):
    return {f"{name}{number}": text for number, text in enumerate(said, 1)}


def _exam(count):
    return (
        "train",
    ), lambda n, s: {"id": str(n), "question": f"{n} {s[0]}?", "choices": _lettered(s, count)} | {"answerKey": "B"}


def _pair(n, s):
    return {"premise": f"{n} {s[0]}", "hypothesis": s[1]}


def _stem(count):
    return THREE, lambda n, s: {"question_stem": f"{n} {s[0]}?", "choices": _lettered(s, count), "answerKey": "B"}


SCHEMAS = {
    "alexandrainst/m_arc": (
        THREE,
        lambda n, s: {"id": str(n), "instruction": f"{n} {s[0]}?", **_options(s), "option_e": None, "answer": "B"},
    ),
    "alexandrainst/m_mmlu": (
        ("train", "val", "test"),
        lambda n, s: {"id": str(n), "instruction": f"{n} {s[0]}?", **_options(s), "answer": "B"},
    ),
    "alexandrainst/m_hellaswag": (
        ("val",),
        lambda n, s: {"activity_label": str(n), "ctx_a": s[0], "ctx_b": s[2], "endings": s, "label": "1"},
    ),
    "EleutherAI/lambada_multilingual_stablelm": (("test",), lambda n, s: {"text": f"{n} {s[0]}"}),
    "hf://datasets/NOVA-vision-language/calame-pt/calamept_all.jsonl": (
        ("test",),
        lambda n, s: {"id": n, "sentence": f"{n} O gato bebe", "last_word": "leite" if n < 7 else "   "},
    ),
    "mrlbenchmarks/global-piqa-nonparallel": (
        ("test",),
        lambda n, s: {"prompt": f"{n} {s[2]}", "solution0": s[0], "solution1": s[1], "label": 1},
    ),
    "nilc-nlp/assin": (THREE, lambda n, s: _pair(n, s) | {"relatedness_score": 4.0, "entailment_judgment": 1}),
    "nilc-nlp/assin2": (THREE, lambda n, s: _pair(n, s) | {"relatedness_score": 1.5 + n % 4, "entailment_judgment": 1}),
    "facebook/belebele": (
        ("test",),
        lambda n, s: (
            {"flores_passage": s[3], "question": f"{n}?", **_numbered("mc_answer", s)} | {"correct_answer_num": "2"}
        ),
    ),
    "eduagarcia/enem_challenge": _exam(5),
    "eduagarcia-temp/BLUEX_without_images": _exam(4),
    "eduagarcia/oab_exams": _exam(4),
    "ruanchaves/faquad-nli": (THREE, lambda n, s: {"question": f"{n} {s[0]}?", "answer": s[0], "label": 1 - n % 2}),
    "eduagarcia/portuguese_benchmark": (THREE, lambda n, s: {"idx": n, "sentence": f"{n} {s[0]}", "label": 1 - n % 2}),
    "eduagarcia/tweetsentbr_fewshot": (
        ("train", "test"),
        lambda n, s: {"id": n, "sentence": f"{n} {s[0]}", "label": ["Positive", "Negative", "Neutral"][n % 3]},
    ),
    "ai4bharat/indic_glue csqa.hi": (
        ("test",),
        lambda n, s: (
            {"question": f"{n} <MASK> {s[3]}", "answer": s[1], "category": "X", "title": s[2], "options": s}
            | {"out_of_context_options": []}
        ),
    ),
    "ai4bharat/indic_glue": (THREE, lambda n, s: {"text": f"{n} {s[0]}", "label": 2 - n % 3}),
    "hf://datasets/ai4bharat/IndicCOPA/data/test.hi.jsonl": (
        ("test",),
        lambda n, s: (
            {"premise": f"{n} {s[3]}।", **_numbered("choice", s[:2]), "label": 1}
            | {"question": ["cause", "effect"][n % 2]}
        ),
    ),
    "Divyanshu/indicxnli": (("validation", "test"), lambda n, s: _pair(n, s) | {"label": n % 3}),
    "ai4bharat/MILU": (
        ("validation", "test"),
        lambda n, s: {"question": f"{n} {s[0]}?", **_numbered("option", s), "target": "option2"},
    ),
    "hishab/titulm-bangla-mmlu": (("dev", "test"), lambda n, s: {"question": f"{n}?", "options": s, "answer": "B"}),
    "hishab/boolq_bn": (
        THREE,
        lambda n, s: {"passage": s[0], "question": f"{n} {s[1]}?", "answer": "no", "answer_bn": "না"},
    ),
    "hishab/commonsenseqa-bn": _stem(5),
    "hishab/openbookqa-bn": _stem(4),
    "hishab/piqa-bn": (THREE, lambda n, s: {"goal": f"{n} {s[2]}", **_numbered("sol", s[:2]), "label": 1}),
}


def published(language):
    """A stand-in for datasets.load_dataset."""
    import datasets

    def load_dataset(path, name=None, data_files=None, **_):
        place = data_files["test"] if path == "json" else path
        splits, row = SCHEMAS.get(f"{place} {name}") or SCHEMAS[place]
        rows = [row(number, SAYINGS[language]) for number in range(8)]
        return datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split in splits})

    return load_dataset


_FAKE_VLLM = {
    "vllm-0.34.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: vllm\nVersion: 0.34.0\n",
    "vllm/lora/request.py": "LoRARequest = None",
    "vllm/renderers/hf.py": "resolve_chat_template = lambda tokenizer, chat_template, tools, model_config: None",
    "vllm/tokenizers.py": """
from transformers import AutoTokenizer
get_tokenizer = lambda name, tokenizer_mode, **more: AutoTokenizer.from_pretrained(name, **more)
""",
    "vllm/__init__.py": """
import os
from types import SimpleNamespace as Fields
import torch
from transformers import AutoModelForCausalLM

TokensPrompt, SamplingParams = dict, Fields

class LLM:
    def __init__(self, model, dtype, max_model_len, revision, tokenizer, tokenizer_mode, tokenizer_revision, seed,
                 trust_remote_code, tensor_parallel_size, max_num_seqs, quantization, enable_lora, max_lora_rank):
        assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        length = max_model_len or self.model.config.max_position_embeddings
        self.llm_engine = Fields(model_config=Fields(dtype=self.model.dtype, max_model_len=length))

    @torch.no_grad()
    def generate(self, prompts, sampling_params, use_tqdm, lora_request):
        return [self.one(prompt["prompt_token_ids"], each) for prompt, each in zip(prompts, sampling_params)]

    def one(self, ids, settings):
        scores = self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        told = [{id: float(row[id]) for id in (token, int(row.argmax()))} for token, row in zip(ids[1:], scores)]
        return Fields(prompt_logprobs=[None, *told], outputs=[Fields(text=" of", finish_reason="length")])
""",
}


def fake_vllm_in(folder: Path):
    """What the harness uses of vLLM 0.34, with real likelihoods. Every reply is " of", and runs out of tokens."""
    for name, source in _FAKE_VLLM.items():
        write(folder / name, source.encode())
    return folder
