"""The stage that writes a GGUF file, and keeps it only if llama.cpp agrees with transformers.

The file is first written in float32, where any difference beyond rounding is a fault, and quantised from that.
"""

import math
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import torch
from transformers import GenerationConfig
from transformers.utils import logging as transformers_logging

from llm_foundry.shared.flags import InputOptions, OutputOptions
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.saving import make_model_job
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.single_file import run_file_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import atomic_write, digest
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.gguf_export import architecture, checks
from llm_foundry.tools.gguf_export.llama_cpp import LlamaCpp
from llm_foundry.tools.gguf_export.modelfile import build_modelfile, is_split_otherwise
from llm_foundry.tools.gguf_export.texts import BUILT_IN_TEXTS, cut_passages, read_texts
from llm_foundry.tools.gguf_export.vocabulary import GgufVocabulary

_TYPES = {torch.bfloat16: "BF16", torch.float16: "F16"}
_CHECKED_CONTEXT = 1024
_NOTABLE_LOSS = 0.05


@dataclass(frozen=True)
class GgufOptions:
    """Settings of export_gguf.py."""

    model: str
    quantize: str | None = None
    sample_size: int = 64
    """In MiB."""
    scored_tokens: int = 4096
    assume_nfc: bool = False
    force_modelfile: bool = False


def export_gguf(options: GgufOptions, llama: LlamaCpp, reading: InputOptions, out: OutputOptions) -> None:
    if out.output.suffix != ".gguf" or '"' in out.output.name or not out.output.name.isprintable():
        raise UserError(f"--output {out.output} must end in .gguf, and have no quote or line break in its name.")
    llama.check_installed()
    source = SourceModel.open(options.model)
    architecture.check_architecture(source)
    if (context := architecture.get_context_length(source.config)) < source.config.max_position_embeddings:
        log.warning(f"llama.cpp lacks this model's sliding window, so the file's context is one window: {context:,}.")
    vocabulary = GgufVocabulary(source, options.assume_nfc)
    if is_split_otherwise(source, vocabulary) and not options.force_modelfile:
        log.warning("Ollama 0.24 would give this model wrong ids, so it gets no Modelfile. Serve it with llama-server.")
        modelfile = None
    else:
        modelfile = build_modelfile(out.output.name, source, vocabulary).encode()
    texts = read_texts(reading, options.sample_size << 20) if reading.input else {}
    job = make_model_job(settings_of(options, without=["model", "force_modelfile"]), out, [source])
    job = replace(job, inputs=[*job.inputs, {"name": "the text", "hash": digest(list(texts.values()))}])

    def work(file: BinaryIO) -> dict[str, Any]:
        with _make_scratch(out.output) as scratch:
            return _write_and_check(source, vocabulary, texts, options, llama, scratch, Path(file.name).absolute())

    run_file_stage(job, out, work)
    if (path := out.output.with_suffix(".Modelfile")).exists() and not out.overwrite:
        if path.read_bytes() != modelfile:
            log.warning(f"{path} is not this model's, or was edited. It stays, unless you give --overwrite.")
    elif modelfile is None:
        path.unlink(missing_ok=True)
    else:
        with atomic_write(path) as target:
            target.write(modelfile)


@contextmanager
def _make_scratch(output: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next run removes what a killed one left."""
    scratch = output.absolute().with_name(f".{output.name}.work")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_and_check(
    source: SourceModel,
    vocabulary: GgufVocabulary,
    texts: dict[str, str],
    options: GgufOptions,
    llama: LlamaCpp,
    scratch: Path,
    target: Path,
) -> dict[str, Any]:
    config, weights = source.config, source.open_weights(scratch / "weights")
    kind = options.quantize or _TYPES.get(weights.dtype, "F32")
    files = {"F32": scratch / "float32.gguf", kind: target}
    transformers_logging.disable_progress_bar()
    model = type(source.layout.model).from_pretrained(
        weights.folder, config=config, dtype=torch.float32, generation_config=GenerationConfig()
    )
    _write_float32(files["F32"], model, vocabulary)

    built_in = {f"built-in text {number}": text for number, text in enumerate(BUILT_IN_TEXTS, 1)}
    if vocabulary.needs_nfc:
        if count := sum(not unicodedata.is_normalized("NFC", text) for text in texts.values()):
            log.warning(f"{count:,} of your {len(texts):,} texts are not NFC. As they are, they would get other ids.")
        texts, built_in = ({k: unicodedata.normalize("NFC", v) for k, v in each.items()} for each in (texts, built_in))
    # Beyond the original length, llama.cpp changes LongRoPE's factors by the context's size and not by the text's.
    original = config.rope_parameters.get("original_max_position_embeddings", _CHECKED_CONTEXT)
    context = min(_CHECKED_CONTEXT, original, architecture.get_context_length(config))
    with llama.serve(files["F32"], context, scratch) as post:
        counts = {"texts": len(texts | built_in), "tokens": checks.compare_ids(post, vocabulary, texts | built_in)}
        checks.compare_chats(post, vocabulary)
        checks.check_stops(post, vocabulary)
    log.info(f"llama.cpp gives transformers' ids for all {counts['texts']:,} texts.")

    if kind != "F32":
        llama.quantize(files["F32"], target, kind)
    length = max(context - 16, context // 2)  # a passage on its own may have a few more tokens
    passages = cut_passages(list((texts or built_in).values()), vocabulary.backend, options.scored_tokens, length)
    if not passages:
        raise UserError("--input has too little text to score.")
    figures = checks.LogitComparison(llama, vocabulary, passages, context, scratch).measure(model, files)
    _log_figures(figures, kind)
    return {"kind": "gguf", "counts": counts, "type": kind, "figures": figures, "llama_cpp": llama.read_version()}


def _write_float32(path: Path, model: Any, vocabulary: GgufVocabulary) -> None:
    # It gets no general.name: llama.cpp changes how it reads special tokens if that has "phi3" in it.
    with closing(gguf.GGUFWriter(path, architecture.get_architecture_name(model.config))) as writer:
        architecture.add_model(writer, model)
        vocabulary.add_to(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _log_figures(figures: dict[str, dict[str, float]], kind: str) -> None:
    exact = figures["F32"]
    log.info("In float32, {tokens:,} tokens' logits differ by at most {largest_logit_difference:.1e}.".format(**exact))
    for name, own in figures.items():
        log.info(f"{name}: {own['bits_per_byte']:.4f} bits per byte, {own['same_top_token']:.1%} the same top token")
    if not math.isfinite(loss := figures[kind]["bits_per_byte"] / exact["bits_per_byte"] - 1):
        raise UserError(f"As {kind}, the model's logits are not finite. Give another --quantize.")
    if loss > _NOTABLE_LOSS:
        log.warning(f"{kind} raises bits per byte by {loss:.0%}. Consider a larger type, such as Q8_0.")
