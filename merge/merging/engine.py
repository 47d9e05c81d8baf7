"""mergekit's planner, methods and executor, on exactly the tensors that a model has.

Its `run_merge` takes the tensors from a list for each architecture, and leaves out in silence what that list lacks,
such as a Llama's MLP biases. So it gets a list that is made from the model itself. Each tensor is a graph of its own
with a seed of its own, which keeps DARE's masks independent of the order of the work.

The other differences from mergekit-yaml 0.1.5:
- Experts keep the input's names, and are not stacked under new ones.
- Equal shapes with other token ids are refused, and not mixed by index.
- A misspelt key, or a filter that matches nothing, is refused.
- Without a base model, the config and the tokenizer come from a chosen model (compatibility.py), and not from any.
- Sums are made in float32. `dtype` is only that of the result, and `out_dtype` wins over it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import dropwhile
from pathlib import Path
from typing import Any

import torch
from mergekit import merge_methods
from mergekit.architecture import ModelArchitecture, ModuleArchitecture, ModuleDefinition, WeightInfo
from mergekit.config import MergeConfiguration
from mergekit.graph import Executor
from mergekit.io.lazy_tensor_loader import LazyTensorLoader, ShardedTensorIndex
from mergekit.io.tasks import LoaderCache, SaveTensor
from mergekit.options import MergeOptions
from mergekit.plan import MergePlanner
from pydantic import ValidationError

from llm_foundry.merge.merging.request import Table, iter_parameters, list_model_groups, map_model_names
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.tensor_layout import TensorLayout
from llm_foundry.shared.models.weights import SafetensorsReader
from llm_foundry.shared.utils.config import check_keys
from llm_foundry.shared.utils.errors import UserError, first_line, suggest
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import require_attributes
from llm_foundry.shared.utils.seeds import derive_seed

_LAYER = re.compile(r"(.*?\.)(\d+)\.")


class _Architecture(ModuleArchitecture):
    def __init__(self, layout: TensorLayout) -> None:
        stacks = Counter[str]()
        for name, tensor in layout.to_file_format(layout.tensors).items():
            if match := _LAYER.match(name):
                stacks[match[1]] += tensor.numel()
        stack = max(stacks, key=stacks.__getitem__, default=None)  # a vision tower has layers too
        later = layout.to_file_format(dict(dropwhile(lambda item: not _LAYER.match(item[0]), layout.tensors.items())))
        self.before: list[Any] = []
        self.after: list[Any] = []
        self.layers: dict[int, list[Any]] = {}
        for name, tensor in layout.to_file_format(layout.tensors).items():
            axis, dtype = 0 if name in layout.vocab_tensors else None, None if tensor.is_floating_point() else "int64"
            info = WeightInfo(name=name, vocabulary_axis=axis, force_dtype=dtype)
            if (match := _LAYER.match(name)) and match[1] == stack:
                self.layers.setdefault(int(match[2]), []).append(info)
            else:
                (self.after if name in later else self.before).append(info)

    def pre_weights(self, config: Any) -> list[Any]:
        return self.before

    def post_weights(self, config: Any) -> list[Any]:
        return self.after

    def layer_weights(self, index: int, config: Any) -> list[Any]:
        return self.layers.get(index, [])

    def num_layers(self, config: Any) -> int:
        return max(self.layers, default=-1) + 1


class MergePlan:
    """mergekit's tasks for each tensor. Building the plan checks every setting.

    `tokenizer` is where the result's will lie, if rows are to be aligned.
    """

    def __init__(
        self, document: Table, models: dict[str, SourceModel], lead: SourceModel, tokenizer: Path | None
    ) -> None:
        require_attributes(LoaderCache, "loaders")
        architecture, self._dtype = _Architecture(lead.layout), document.get("dtype")
        _check_slices(document, architecture.num_layers(lead.config))
        _check_parameters(document, list(lead.layout.shapes))
        # mergekit tells models apart by path, and a model may be merged with itself.
        self._paths = {key: f"{model.folder}{'/.' * number}" for number, (key, model) in enumerate(models.items())}
        # As tables, since in a plain name it takes + and @ for an adapter and a revision.
        given = map_model_names(document, lambda key, _: {"model": {"path": self._paths[key]}})
        given["dtype"] = "float32"
        given["tokenizer"] = tokenizer and given["tokenizer"] | {"source": {"model": {"path": str(tokenizer)}}}
        modules = {"default": ModuleDefinition(architecture=architecture)}
        try:
            config = MergeConfiguration.model_validate(given)
            self._references = config.referenced_models()
            whole = ModelArchitecture(modules=modules, architectures=[], model_type="")
            plan = MergePlanner(config, whole, MergeOptions(quiet=True), lead.config).plan_to_disk("")
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(str(part) for part in problem["loc"][:4]) or "a parameter"
            raise UserError(f"mergekit refuses {place}, {problem['input']!r}: {problem['msg']}.") from None
        except (RuntimeError, ValueError) as error:
            raise UserError(f"mergekit refuses this {document['merge_method']} merge: {first_line(error)}.") from None
        # Without the tasks that save. mergekit's plan_in_memory would give this, but fails with a TypeError.
        self._tasks = {task.tensor_name: task.tensor_task for task in plan if isinstance(task, SaveTensor)}

    def run(self, weights: dict[str, SafetensorsReader], seed: int) -> Iterator[tuple[str, torch.Tensor]]:
        by_path, cache = {self._paths[key]: each for key, each in weights.items()}, LoaderCache()
        cache.loaders = {each: _make_loader(by_path[each.model.path]) for each in self._references}
        try:
            for name, task in self._tasks.items():
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(derive_seed(seed, name))
                    try:
                        ((_, tensor),) = Executor([task]).run(quiet=True)
                    except (ValueError, AssertionError, KeyError) as error:
                        raise UserError(f"mergekit cannot merge {name}: {first_line(error)}.") from None
                dtype = reduce(torch.promote_types, (each.entries[name].dtype for each in weights.values()))
                yield name, tensor.to(getattr(torch, self._dtype) if self._dtype and dtype.is_floating_point else dtype)
        finally:
            del cache.loaders  # the cache outlives a merge, and the next may find other weights at these paths


def _make_loader(weights: SafetensorsReader) -> Any:
    files = {name: entry.file.name for name, entry in weights.entries.items()}
    return LazyTensorLoader(ShardedTensorIndex(str(weights.folder), True, files, []))


def weigh_equally(document: Table) -> None:
    """Fill in the weights, if the document has none at all."""
    methods = {method.spec.name: method.spec for method in merge_methods.registered_methods()}
    if (name := document["merge_method"]) not in methods:
        raise UserError(f"mergekit has no merge_method '{name}'. {suggest(name, methods)}")
    given, group = {key for table in iter_parameters(document) for key in table}, list_model_groups(document)[0]
    if name == "slerp":
        document.setdefault("base_model", group[0]["model"])
        document["parameters"] |= {} if "t" in given else {"t": 0.5}
    elif "weight" not in given and any(each.name == "weight" for each in methods[name].parameters):
        weighed = [entry for entry in group if name == "linear" or entry["model"] != document.get("base_model")]
        document["parameters"]["weight"] = 1 / max(len(weighed), 1)


def _check_slices(document: Table, layers: int) -> None:
    ranges = [{tuple(source["layer_range"]) for source in each["sources"]} for each in document.get("slices", ())]
    order = [layer for same in ranges for start, end in same for layer in range(start, min(end, layers + 1))]
    if ranges and order != list(range(layers)):
        raise UserError(
            f"slices must take each of the layers [0, {layers}] once, in order, and from the same range of every "
            "model. To stack or drop layers, run mergekit-yaml itself."
        )


def _check_parameters(document: Table, tensors: list[str]) -> None:
    method = merge_methods.get(document["merge_method"]).spec
    known = {each.name for other in merge_methods.registered_methods() for each in other.spec.parameters}
    for table in iter_parameters(document):
        check_keys(table, sorted(known), "parameters")
        for name, setting in table.items():
            if all(each.name != name for each in method.parameters):
                log.warning(f"The parameter {name} has no effect on {method.name}.")
            _check_setting(name, setting, tensors)


def _check_setting(name: str, setting: Any, tensors: list[str]) -> None:
    if isinstance(setting, list):
        for each in setting:
            _check_setting(name, each, tensors)
    elif isinstance(setting, dict):
        check_keys(setting, ("filter", "value"), name)
        if (part := setting.get("filter")) not in (None, "*") and not any(str(part) in tensor for tensor in tensors):
            example = tensors[len(tensors) // 2]
            raise UserError(f"{name}: the filter '{part}' is in no tensor's name, such as {example}.")
        _check_setting(name, setting.get("value"), tensors)
    elif name == "density" and isinstance(setting, int | float) and not 0 < setting <= 1:
        raise UserError(f"density is a share above 0 and up to 1, not {setting}.")
