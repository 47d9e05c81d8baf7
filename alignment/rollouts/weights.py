"""The weights that vLLM is sent after an update, in the form of the model's files.

transformers renames and stacks some weights as it loads them, above all those of experts. TRL sends them as they are in
memory, while vLLM's loaders are written for the files.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from peft import PeftModel
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from llm_foundry.shared.utils.requirements import require_attributes


def send_in_file_format(generation: Any) -> None:
    """Make TRL's VLLMGeneration send what save_pretrained would write, to a server or to a colocated engine."""
    require_attributes(generation, "_iter_named_params")
    iter_whole_weights, model = generation._iter_named_params, generation.model  # gathered, and with LoRA merged
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    # Such as a router's bias. vLLM holds it as a weight, which it discards when it goes to sleep.
    buffers = sorted(dict(model.named_buffers()).keys() & model.state_dict().keys())

    def iter_stored_weights() -> Iterator[tuple[str, Tensor]]:
        # Sibling layers go together, since a file may hold them as one tensor, as with queries, keys and values.
        for _, siblings in groupby(iter_whole_weights(), lambda named: named[0].rsplit(".", 2)[0]):
            yield from revert_weight_conversion(model, dict(siblings)).items()
        values = {name.replace(".base_layer", ""): model.get_buffer(name) for name in buffers}
        for name, value in revert_weight_conversion(model, values).items():
            yield name, value.to(generation.accelerator.device)

    generation._iter_named_params = iter_stored_weights
