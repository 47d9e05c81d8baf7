"""The harness's two back ends, made to count what they would cut or cut short in silence."""

import math
import os
from collections import Counter, deque
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lm_eval.api.model import CacheHook
from lm_eval.models.utils import normalize_gen_kwargs
from transformers import AutoConfig

from llm_foundry.evals.benchmarks.instructions import GeneratedText
from llm_foundry.evals.benchmarks.windows import cut_windows
from llm_foundry.evals.scoring.masked import open_masked_model
from llm_foundry.evals.scoring.pretrained import NAN_MESSAGE, open_tokenizer
from llm_foundry.evals.scoring.settings import EvalOptions, EvalSettings
from llm_foundry.shared.chats.reasoning import THINK_CLOSE
from llm_foundry.shared.chats.templates import get_template
from llm_foundry.shared.inputs.conversations import count_common_prefix
from llm_foundry.shared.models.device import choose_device
from llm_foundry.shared.models.meta_model import is_masked_lm
from llm_foundry.shared.models.tokenizer import adds_bos, hash_vocabulary
from llm_foundry.shared.models.vllm_env import require_vllm
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import require_attributes

_CPU_REPLIES = 16  # at once: a step of generation takes little longer than for one


class _CountingMixin:
    """Counts a back end's requests, cut prompts and empty answers. List it first among the bases."""

    counts: Counter[str]
    endings: deque[bool]
    """For each reply of the latest batch, whether the model ended it."""
    beyond_context: int
    """A context and its continuation may have this many more tokens than `max_length`."""
    text_prefix: list[int]
    """The ids before a plain text, also where a chat template writes the BOS of prompts."""
    window_bytes: int | None = None
    reply_batch_size: int | None = None
    """For instructions, where it is not that of other requests."""

    def _loglikelihood_tokens(self: Any, requests: list[Any], *more: Any, **named: Any) -> Any:
        limit = self.max_length + self.beyond_context
        if (longest := max(len(answer) for _, _, answer in requests)) >= limit:
            raise UserError(f"An answer of {longest:,} tokens does not fit the context of {self.max_length:,}.")
        self.counts.update(requests=len(requests), prompts_cut=sum(len(a) + len(b) > limit for _, a, b in requests))
        results = super()._loglikelihood_tokens(requests, *more, **named)  # type: ignore[misc]
        if any(math.isnan(likelihood) for likelihood, _ in results):  # argmax would take the first choice
            raise FoundryError(NAN_MESSAGE)
        return results

    def loglikelihood_rolling(self: Any, requests: list[Any], *more: Any, **named: Any) -> Any:
        """Score texts without the tokenizer's BOS and EOS, which would count as text. The harness adds its own BOS."""
        if self.window_bytes:
            return self._score_windows([cut_windows(request.args[0], self.window_bytes) for request in requests])
        encode = self.tok_encode
        start, end = int(encode("a")[0] == self.prefix_token_id), -1 if encode("a")[-1] == self.eot_token_id else None
        self.tok_encode = lambda text: encode(text)[start:end]
        try:
            return super().loglikelihood_rolling(requests, *more, **named)  # type: ignore[misc]
        finally:
            del self.tok_encode

    def _score_windows(self: Any, texts: list[list[tuple[str, str]]]) -> list[float]:
        requests = []
        for word, rest in (window for windows in texts for window in windows):
            context, ids = (self.tokenizer.encode(text, add_special_tokens=False) for text in (word, word + rest))
            given = count_common_prefix(context, ids)  # a token that spans the word's end is scored
            if len(self.text_prefix + ids) >= self.max_length + self.beyond_context:
                raise UserError(f"A window has {len(ids):,} tokens, too many for the context. Lower --window-bytes.")
            requests.append((None, self.text_prefix + ids[:given] or [self.prefix_token_id], ids[given:]))
        if not (scored := [request for request in requests if request[2]]):
            raise UserError("Each text is a single word, which leaves nothing to score with --window-bytes.")
        answers = iter(self._loglikelihood_tokens(scored))
        likelihoods = (next(answers)[0] if ids else 0.0 for _, _, ids in requests)
        return [sum(islice(likelihoods, len(windows)), 0.0) for windows in texts]

    def generate_until(self: Any, requests: list[Any], *more: Any, **named: Any) -> list[GeneratedText]:
        cut = 0
        for prompt, arguments in (request.args for request in requests):
            budget = normalize_gen_kwargs(arguments, self.max_gen_toks)["max_gen_toks"]
            cut += len(self.tok_encode(prompt)) + budget > self.max_length
        if cut == len(requests):
            raise UserError(
                f"With {budget:,} tokens kept for the answer, no prompt fits the context of {self.max_length:,}. "
                "Lower --max-new-tokens or --num-fewshot."
            )
        # The harness sorts its requests. Only its cache's hook names each reply in the order of generation.
        self.endings, ended = deque(), {}

        def note_ending(_: str, request: tuple[str, Any], text: str) -> None:
            ended[request[0], text] = self.endings.popleft()

        self.set_cache_hook(SimpleNamespace(add_partial=note_ending))
        try:
            texts = super().generate_until(requests, *more, **named)  # type: ignore[misc]
        finally:
            self.set_cache_hook(CacheHook(None))
        replies = list(map(GeneratedText, texts))
        for request, reply in zip(requests, replies, strict=True):
            reply.ended = ended[request.args[0], reply]
        self.counts.update(truncated=sum(not reply.ended for reply in replies))
        self.counts.update(requests=len(requests), prompts_cut=cut, empty=sum(not text.strip() for text in replies))
        return replies


def _make_hf_class() -> Any:
    from lm_eval.models.huggingface import HFLM

    require_attributes(HFLM, "_create_model", "_loglikelihood_tokens", "_model_generate", "AUTO_MODEL_CLASS")

    class Transformers(_CountingMixin, HFLM):
        beyond_context = 1

        def _create_model(self, *arguments: Any, **named: Any) -> None:
            auto: Any = self.AUTO_MODEL_CLASS  # type: ignore[has-type]

            def from_pretrained(*arguments: Any, **named: Any) -> Any:
                model, report = auto.from_pretrained(*arguments, **named, output_loading_info=True)
                if missing := sorted(report["missing_keys"]):
                    raise UserError(f"It lacks {len(missing)} weight(s), such as {missing[0]}, which would be random.")
                return model

            self.AUTO_MODEL_CLASS = SimpleNamespace(from_pretrained=from_pretrained)
            super()._create_model(*arguments, **named)
            self.AUTO_MODEL_CLASS = auto

        def _model_generate(self, context: Any, max_length: int, stop: list[str], **named: Any) -> Any:
            # The harness applies stop strings to what follows the reasoning, but would stop generating inside it.
            early = [mark for mark in stop if not self.think_end_token or mark == self.tokenizer.eos_token]
            output = super()._model_generate(context, max_length, early, **named)
            ends = self.model.generation_config.eos_token_id
            ends = {self.eot_token_id, *(ends if isinstance(ends, list) else [ends])}
            for reply in output[:, context.shape[1] if self.backend == "causal" else 1 :].tolist():
                text = self.tok_decode(reply, skip_special_tokens=False)
                if end := self.think_end_token:
                    text = "".join(text.split(end if isinstance(end, str) else self.tokenizer.decode(end))[1:][-1:])
                stopped = any(mark in (text.lstrip() if end else text) for mark in stop if mark)
                self.endings.append(stopped or not ends.isdisjoint(reply))
            return output

    return Transformers


def _make_vllm_class() -> Any:
    require_vllm()
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # a fork cannot use CUDA once this process has
    from lm_eval.models.vllm_causallms import VLLM

    require_attributes(VLLM, "_loglikelihood_tokens", "_model_generate")

    class Vllm(_CountingMixin, VLLM):
        beyond_context = -1

        def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> Any:
            """The harness would pass enable_thinking=None, which some templates take for false."""
            asked = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
            asked.update(add_generation_prompt=add_generation_prompt, continue_final_message=not add_generation_prompt)
            return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **self.chat_template_args | asked)

        def _model_generate(self, requests: list[Any], generate: bool = False, sampling_params: Any = None) -> Any:
            outputs = super()._model_generate(requests, generate, sampling_params)
            if generate:
                self.endings.extend(each.outputs[0].finish_reason != "length" for each in outputs)
            return outputs

    return Vllm


def choose_dtype(config: Any, asked: str, is_ours: bool) -> str:
    """Resolve auto as the dtype that the model computes in. Left to itself, vLLM would narrow any float32."""
    if asked != "auto" or not torch.cuda.device_count():
        return asked
    stored = str(config.dtype or "auto").removeprefix("torch.")
    # Our trainers store the optimiser's float32 copy of weights that they run in bfloat16, where a GPU has that.
    return "bfloat16" if stored == "float32" and is_ours and torch.cuda.get_device_capability()[0] >= 8 else stored


def open_model(
    folder: Path, settings: EvalSettings, options: EvalOptions, is_ours: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Return the harness's model, and what the settings came to for it."""
    has_gpu = choose_device() == "cuda"
    trusted = bool(settings.model_args.get("trust_remote_code"))
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    # The harness would load an encoder as a decoder that sees the answers. It does know encoder-decoders.
    if is_masked_lm(config) and not getattr(config, "is_encoder_decoder", False):
        return open_masked_model(folder, settings, options, choose_dtype(config, settings.dtype, is_ours))
    tokenizer = open_tokenizer(folder, settings)
    template = get_template(tokenizer) if settings.apply_chat_template else None
    if template == "":
        raise UserError("It has no chat template. Score it without --apply-chat-template.")
    think_end: str | int | None = settings.think_end_token or (THINK_CLOSE if THINK_CLOSE in (template or "") else None)
    arguments = {
        "pretrained": str(folder),
        "dtype": choose_dtype(config, settings.dtype, is_ours),
        "max_length": settings.max_length,
        # As in training, a template writes any BOS itself.
        "add_bos_token": False if template else settings.add_bos,
        "think_end_token": think_end,
        "batch_size": options.batch_size,
    }
    if settings.backend == "vllm":
        arguments |= {"tensor_parallel_size": options.gpus_per_model, "seed": settings.seed}
        model = _make_vllm_class()(**arguments | settings.model_args)
        dtype = model.model.llm_engine.model_config.dtype
    else:
        special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        arguments["think_end_token"] = special.get(think_end, think_end)  # decoding drops a special token's text
        arguments |= {"device": "cuda" if has_gpu else "cpu", "parallelize": options.gpus_per_model > 1}
        if not has_gpu and options.batch_size == "auto":  # the search ends where memory does, and that kills a CPU job
            arguments["batch_size"] = 1
        arguments["softmax_dtype"] = "float32"  # bfloat16 would round a text's log-likelihood to three digits
        model = _make_hf_class()(**arguments | settings.model_args)
        model.reply_batch_size = _CPU_REPLIES if arguments["batch_size"] != options.batch_size else None
        dtype = model.model.dtype
    prompts_have_bos = model.tok_encode("a")[0] == model.tokenizer.bos_token_id
    has_bos = adds_bos(tokenizer) if settings.add_bos is None else prompts_have_bos
    model.text_prefix = [tokenizer.bos_token_id] if has_bos else []
    if settings.add_bos and not prompts_have_bos:
        log.warning("--add-bos has no effect, since the tokenizer has no BOS to add.")
    used = {"dtype": str(dtype).removeprefix("torch."), "max_length": model.max_length, "add_bos": prompts_have_bos}
    used.update(batch_size=arguments["batch_size"], think_end_token=think_end, tokenizer=hash_vocabulary(tokenizer))
    used["softmax_dtype"] = str(settings.model_args.get("softmax_dtype", "float32"))
    used["one_bos"] = True  # unlike the first release's results
    used["chat_template"] = template and digest(template)[:8]
    return model, used
