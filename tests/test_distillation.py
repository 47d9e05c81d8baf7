"""distill.py against plain references: with one tokenizer, an extended one and an unrelated one."""

import json
import math
import os
import random
import re
import shutil
import subprocess

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.alignment.distillation import loss
from llm_foundry.alignment.distillation.matching import UNALIGNED, TokenMatcher

import fake_vllm
from alignment_helpers import DISTILL, SFT, assert_same_run, chats, flags_of, foreign_model, lines, train, turns, unseen
from helpers import command, manifest, refused, run, start, wait_for
from training_helpers import LLAMA, kill_ranks, on_ranks

NEW_WORDS = ["ação", "não", "irmã"]
NEW_CHATS = [{"messages": turns(f"The {n}?", f"The {NEW_WORDS[n % 3]} of it")} for n in range(16)]
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
ON_POLICY = {"flags": {"on_policy": True}, "max_completion_length": 8}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)


def extend(source, folder, words, bias):
    """Append merges that make one token of each word. Its logit is that of its first piece, plus `bias`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(".foundry", "logs"))
    model, tokenizer = load(source)
    spec, firsts = json.loads((folder / "tokenizer.json").read_text()), []
    vocabulary = spec["model"]["vocab"] = tokenizer.get_vocab()
    for word in words:
        joined, *rest = tokenizer.tokenize(f" {word}")
        first = vocabulary[joined]
        for piece in rest:
            if joined + piece not in vocabulary:
                spec["model"]["merges"].append([joined, piece])
                vocabulary[joined + piece] = len(vocabulary)
                firsts.append(first)
            joined += piece
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    model.resize_token_embeddings(len(vocabulary), mean_resizing=False)
    with torch.no_grad():
        # The mean of the final states serves as a bias.
        ids = tokenizer.apply_chat_template([row["messages"] for row in chats(16)], padding=True, return_tensors="pt")
        mean = model.model(**ids).last_hidden_state.mean((0, 1))
        model.get_input_embeddings().weight[-len(firsts) :] = model.get_input_embeddings().weight[firsts]
        model.lm_head.weight[-len(firsts) :] = model.lm_head.weight[firsts] + bias * mean / mean.square().sum()
    model.save_pretrained(folder)
    return folder


def sentencepiece_model(folder, kind="llama", template=INST, **config):
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    texts = [message["content"] for row in chats(40) for message in row["messages"]]
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=70, special_tokens=["<s>", "</s>"]))
    spec = json.loads(backend.to_str())
    spec["model"]["vocab"] |= {f"<0x{byte:02X}>": len(spec["model"]["vocab"]) + byte for byte in range(256)}
    backend = Tokenizer.from_str(json.dumps(spec))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sizes = {key: value for key, value in LLAMA.items() if key != "model_type"} | {"max_position_embeddings": 256}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | config, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def zoo(base_model, build_once):
    def build(root):
        train(SFT, base_model, root / "sft", max_steps=60, learning_rate=1e-2, logging_steps=60)
        shutil.copytree(root / "sft/model", root / "teacher")
        extend(root / "teacher", root / "unused", NEW_WORDS, -1000)
        extend(root / "teacher", root / "extended", NEW_WORDS, 0)
        sentencepiece_model(root / "unrelated")

    return build_once("distillation", build)


def distill_flags(student, teacher, folder, rows=None, sections=None, flags=None, **training):
    return (
        flags_of(DISTILL, student, folder, rows or chats(16), sections, **training)
        | {"teacher": teacher}
        | (flags or {})
    )


def distill(student, teacher, folder, *more, **named):
    run(DISTILL, **distill_flags(student, teacher, folder, *more, **named))
    return lines(folder)


def first_loss(student, teacher, folder, rows, **named):
    settings = {"per_device_train_batch_size": len(rows) // 2, "gradient_accumulation_steps": 2, "max_steps": 1}
    return distill(student, teacher, folder, rows, **settings, **named)[0]["loss"]


def encode(tokenizer, row):
    """A chat's ids up to its stop token, and where its answer starts."""
    prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(row["messages"])["input_ids"]
    stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
    return torch.tensor([ids[: ids.index(stop, len(prompt)) + 1]]), len(prompt)


def reply(folder, row):
    model, tokenizer = load(folder)
    prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(
        model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    )


@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (0.3, 2.0), (1.0, 1.0)])
def test_with_one_tokenizer_the_loss_and_its_gradient_are_trls(
    beta, temperature, zoo, base_model, tmp_path, monkeypatch
):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 3000)
    (student, tokenizer), (teacher, _), total, count = load(base_model), load(zoo / "teacher"), 0, 0
    for ids, first in (encode(tokenizer, row) for row in chats(8)):
        states = [model.model(ids).last_hidden_state[:, first - 1 : -1] for model in (student, teacher)]
        heads, mask = (student.lm_head.weight, teacher.lm_head.weight), torch.ones_like(ids[:, first:])
        total += _chunked_divergence_loss(*states, *heads, mask, beta, 1, temperature=temperature)[0]
        count += mask.numel()
    (total / count).backward()
    found = first_loss(base_model, zoo / "teacher", tmp_path, chats(8), beta=beta, temperature=temperature)
    assert found == pytest.approx(total.item() / count, rel=1e-3)
    norm = torch.nn.utils.get_total_norm([each.grad for each in student.parameters()])
    assert lines(tmp_path)[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.parametrize("mode", [{}, ON_POLICY], ids=["given", "on-policy"])
def test_a_copy_with_unused_rows_has_no_loss(mode, zoo, tmp_path):
    assert first_loss(zoo / "unused", zoo / "teacher", tmp_path, chats(16), **mode) == pytest.approx(0, abs=1e-4)


def test_with_new_tokens_the_loss_is_that_of_a_plain_loop(zoo, tmp_path):
    (student, own), (teacher, theirs), losses = load(zoo / "extended"), load(zoo / "teacher"), []
    pieces = [[each.id for each in theirs.backend_tokenizer.model.tokenize(token)] if n >= len(theirs) else [n]
              for n, token in enumerate(own.convert_ids_to_tokens(range(len(own))))]  # fmt: skip
    for row in NEW_CHATS[:4]:
        (ids, first), (teacher_ids, place) = encode(own, row), encode(theirs, row)
        assert ids.numel() < teacher_ids.numel()
        q, p = student(ids).logits[0].softmax(-1).tolist(), teacher(teacher_ids).logits[0].softmax(-1).tolist()
        for position, token in enumerate(ids[0].tolist()[first:], first):
            folded = [0.0] * len(theirs)
            for number, probability in enumerate(q[position - 1]):
                folded[pieces[number][0]] += probability
            divergence = sum(a * math.log(a / b) for a, b in zip(p[place - 1], folded, strict=True))
            losses.append(divergence - math.log(q[position - 1][token] / folded[pieces[token][0]]))
            place += len(pieces[token])
    found = first_loss(zoo / "extended", zoo / "teacher", tmp_path, NEW_CHATS[:4])
    assert found == pytest.approx(sum(losses) / len(losses), rel=1e-3)


def probability(folder, row, word):
    """Of the tokens that a chat's answer has for a word."""
    model, tokenizer = load(folder)
    (ids, _), wanted = encode(tokenizer, row), tokenizer.encode(word, add_special_tokens=False)
    found = model(ids).logits[0, :-1].softmax(-1).gather(1, ids[0, 1:, None])
    return found[ids[0, 1:].tolist().index(wanted[0]) :][: len(wanted)].prod().item()


def test_a_new_token_becomes_as_likely_as_its_text_is_for_the_teacher_and_stays_so_on_policy(zoo, tmp_path):
    rows, teacher = [{"messages": turns(f"The {n}?", "The não of it")} for n in range(16)], tmp_path / "sft/model"
    train(SFT, zoo / "teacher", teacher.parent, rows, max_steps=60, learning_rate=1e-2, logging_steps=60)
    student, wanted = extend(teacher, tmp_path / "student", NEW_WORDS, 0), probability(teacher, rows[0], " não")
    assert probability(student, rows[0], " não") < 0.3 < 0.6 < wanted
    distill(student, teacher, tmp_path / "given", rows, max_steps=40, learning_rate=3e-3)
    distill(tmp_path / "given/model", teacher, tmp_path / "own", rows, max_steps=20, learning_rate=3e-3, **ON_POLICY)
    for name in ("given", "own"):
        assert probability(tmp_path / name / "model", rows[0], " não") > 0.8 * wanted


def test_on_policy_a_new_token_fades_if_the_teacher_would_write_only_its_first_piece(zoo, tmp_path):
    student, row = extend(zoo / "teacher", tmp_path / "student", ["ofx"], 0), {"messages": turns("Who?", "The end ofx")}
    distill(
        student,
        zoo / "teacher",
        tmp_path,
        max_steps=30,
        learning_rate=1e-2,
        per_device_train_batch_size=16,
        **ON_POLICY,
    )
    assert probability(tmp_path / "model", row, " ofx") < probability(student, row, " ofx") / 3


def test_a_student_with_another_tokenizer_and_template_learns_the_answer_and_stops(zoo, tmp_path):
    found = distill(zoo / "unrelated", zoo / "teacher", tmp_path, max_steps=60, learning_rate=1e-2)
    assert 0.3 < found[-1]["aligned_ratio"] < 1  # its answer starts with a space
    assert re.fullmatch(" ?The end( of it)*</s>", reply(tmp_path / "model", chats(1)[0]))


def test_on_policy_a_student_with_another_tokenizer_takes_up_the_teachers_answer_and_breaks_no_word(zoo, tmp_path):
    """It writes "Th" and "e", where the teacher has one token."""
    rows = [{"messages": turns(f"The {n}?", "The of it" if n % 4 else "The end")} for n in range(16)]
    student, steps = (
        sentencepiece_model(tmp_path / "student"),
        {"max_steps": 100, "learning_rate": 1e-2, "logging_steps": 100},
    )
    train(SFT, student, tmp_path / "sft", rows, flags={"chat_template": "chatml"}, **steps)
    assert "The end" not in reply(tmp_path / "sft/model", rows[1])
    steps |= {"max_steps": 40, "learning_rate": 5e-3, "per_device_train_batch_size": 16}
    distill(tmp_path / "sft/model", zoo / "teacher", tmp_path, rows, **steps, **ON_POLICY)
    assert re.fullmatch(r" ?The end( of it)*<\|im_end\|>", reply(tmp_path / "model", rows[1]))


def test_the_order_of_the_teachers_ids_makes_no_difference(zoo, base_model, tmp_path):
    other = shutil.copytree(zoo / "teacher", tmp_path / "shuffled")
    (model, tokenizer), spec = load(other), json.loads((other / "tokenizer.json").read_text())
    ordinary = sorted(set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder))
    moved = dict(zip(ordinary, random.Random(0).sample(ordinary, len(ordinary)), strict=True))
    spec["model"]["vocab"] = {token: moved.get(number, number) for token, number in spec["model"]["vocab"].items()}
    (other / "tokenizer.json").write_text(json.dumps(spec))
    for weight in {model.lm_head.weight, model.get_input_embeddings().weight}:
        weight.data[list(moved.values())] = weight.data[ordinary]
    model.save_pretrained(other)
    assert first_loss(zoo / "teacher", other, tmp_path, chats(8)) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("pair", ["extended teacher", "teacher extended", "unrelated teacher", "teacher unrelated"])
def test_any_sampled_ids_are_aligned_at_equal_bytes(pair, zoo):
    matcher, draw = TokenMatcher(*(BaseModel.open(str(zoo / name)) for name in pair.split())), random.Random(0)
    kept = 0
    for _ in range(200):
        ids = [
            each
            for each in draw.choices(range(len(matcher.student.tokenizer)), k=9)
            if each not in matcher.student.stop_ids
        ]
        found = matcher.pair_completion([5], [6, 7], [*ids, matcher.student.stop_ids[0]])
        for position, theirs in zip(found.positions, found.teacher_positions, strict=True):
            if theirs != UNALIGNED:
                before = (
                    matcher._own.spell(found.input_ids[1:position]),
                    matcher._theirs.spell(found.teacher_ids[2:theirs]),
                )
                assert b"".join(before[0]) == b"".join(before[1])
        kept += found.teacher_ids[-1] == matcher.teacher.stop_ids[0] and found.teacher_positions[-1] != UNALIGNED
    assert kept > 190


def test_each_answer_is_aligned_where_a_template_rewrites_earlier_turns(zoo, tmp_path):
    thinking = INST.replace("{% else %} ", "{% else %}{% if loop.last %}<think></think>{% endif %} ")
    teacher = sentencepiece_model(tmp_path / "teacher", template=thinking)
    rows = [{"messages": turns("Who?", "The end", f"The {n}?", "It is of it")} for n in range(4)]
    assert distill(zoo / "unrelated", teacher, tmp_path, rows, max_steps=1)[0]["aligned_ratio"] >= 0.75
    assert manifest(tmp_path / "model")["counts"]["examples"] == 8


@pytest.mark.parametrize(("kind", "config"), [("granite", {"logits_scaling": 4.0}), ("cohere", {"logit_scale": 0.25})])
def test_a_models_own_scaling_of_logits_is_used_or_refused(kind, config, zoo, tmp_path, monkeypatch):
    teacher = sentencepiece_model(tmp_path / "teacher", kind, pad_token_id=1, **config)
    assert first_loss(zoo / "unrelated", teacher, tmp_path / "known", chats(4)) > 0
    monkeypatch.setattr(
        "llm_foundry.alignment.methods.distill.compute_logits", lambda model, states: model.lm_head(states)
    )
    assert "scales its logits" in refused(DISTILL, **distill_flags(zoo / "unrelated", teacher, tmp_path / "unknown"))


def test_a_student_without_a_template_gets_one_and_learns_its_markers_under_lora(zoo, tmp_path):
    student = foreign_model(tmp_path / "student", max_position_embeddings=256)
    distill(student, zoo / "teacher", tmp_path, None, {"lora": {"r": 8}}, max_steps=80, learning_rate=1e-2)
    assert re.fullmatch(r"The end( of it)*<\|im_end\|>", reply(tmp_path / "model", chats(1)[0]))


def test_mistakes_are_refused(zoo, base_model, tmp_path):
    def message(teacher=zoo / "teacher", **named):
        return refused(DISTILL, **distill_flags(base_model, teacher, tmp_path / teacher.name / "run", **named))

    assert "does not stop at the end of an answer" in message(foreign_model(tmp_path / "base"))
    assert "--on-policy" in message(rows=[{"prompt": "Who?"}])
    assert "without --on-policy" in message(max_completion_length=4)
    assert "Give --teacher" in message(teacher_model_name_or_path="other")
    assert "One step takes 32 examples" in message(per_device_train_batch_size=32)
    assert "whose context is 8" in message(sentencepiece_model(tmp_path / "short", max_position_embeddings=8))
    distill(base_model, zoo / "teacher", tmp_path / "unused/run", max_steps=1)
    assert "teacher" in message(zoo / "unused", max_steps=1)


def test_the_card_names_the_teacher_and_takes_none_of_its_training_for_the_students(zoo, base_model, tmp_path):
    shutil.copytree(zoo / "sft/model", tmp_path / "wise")
    distill(base_model, tmp_path / "wise", tmp_path / "student", max_steps=1)
    run("tools/report", input=tmp_path, output=tmp_path / "report", model="student/model")
    cards = [path.read_text() for path in (tmp_path / "report").rglob("*.md")]
    (card,) = (each for each in cards if "was distilled from wise." in each)
    assert "by distillation." in card


@pytest.mark.full
def test_vllm_samples_from_the_student_as_it_learns(zoo, tmp_path):
    # vLLM must get its new markers too, and its experts as files have them.
    student = foreign_model(tmp_path / "student", "mixtral", num_local_experts=2, max_position_embeddings=256)
    settings = {"max_steps": 4, "learning_rate": 1e-2, "temperature": 1e-3, "max_completion_length": 2}
    settings |= {"flags": {"on_policy": True, "rollouts": "colocate"}, "per_device_train_batch_size": 2}
    for fault in ("none", "stale"):
        flags = distill_flags(student, zoo / "teacher", tmp_path / fault, max_loss_rise=1e9, **settings)
        variables = fake_vllm.installed_in(tmp_path / "site") | {"FAKE_VLLM_FAULT": fault}
        done = subprocess.run(command(DISTILL, **flags), env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0 and "Rollouts come from vLLM" in done.stdout + done.stderr, done.stderr
    fresh, stale = ([line["loss"] for line in lines(tmp_path / fault)] for fault in ("none", "stale"))
    assert fresh[0] == stale[0] and fresh != stale


@pytest.mark.parametrize("mode", [pytest.param({}, marks=pytest.mark.full), ON_POLICY], ids=["given", "on-policy"])
def test_a_killed_run_resumes_exactly(mode, zoo, tmp_path):
    def flags(name):
        steps = {"max_steps": 16, "save_steps": 3, "gradient_accumulation_steps": 2, "eval_steps": 16}
        steps |= {"learning_rate": 1e-2, "max_loss_rise": 1e9}  # the loss of so few samples is noisy
        found = distill_flags(zoo / "extended", zoo / "teacher", tmp_path / name, NEW_CHATS, **steps, **mode)
        return found | {"validation": unseen(DISTILL, tmp_path / name)}

    process, work = start(DISTILL, **flags("killed")), tmp_path / "killed/model/.foundry/work"
    assert wait_for(lambda: any(work.glob("*/checkpoints/step-[39]")), process), process.communicate()
    kill_ranks([process])
    assert re.search(r"Continuing from step \d+\n", run(DISTILL, **flags("killed")))
    run(DISTILL, **flags("whole"))
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def test_the_loss_depends_on_neither_ranks_nor_accumulation(zoo, tmp_path, full):
    fsdp, lora = {"parallel": {"strategy": "fsdp"}}, {"lora": {"r": 4}}
    greedy = ON_POLICY | {"top_k": 1}  # or each rank would draw its own answers
    cases = {"ddp": ({}, {}), "on-policy": (fsdp, greedy)}
    cases |= {"fsdp": (fsdp, {}), "lora": (fsdp | lora, {}), "on-policy-ddp": (lora, greedy)} if full else {}

    def flags(name, place, rows, accumulation):
        batch = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
        sections, mode = cases[name]
        settings = {"max_steps": 3, "adam_epsilon": 1e-4} | batch | mode
        found = distill_flags(
            zoo / "teacher", zoo / "unrelated", tmp_path / name / place, chats(19), sections, **settings
        )
        return found | {"validation": unseen(DISTILL, tmp_path / name / place)}

    on_ranks(2, tmp_path, {name: {"script": DISTILL, "flags": flags(name, "two", 2, 2)} for name in cases})
    for name in cases:
        run(DISTILL, **flags(name, "one", 8, 1))
        assert_same_run(tmp_path / name / "two", tmp_path / name / "one", 5e-4)
