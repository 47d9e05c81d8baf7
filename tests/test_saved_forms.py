"""Readers of particular files give the clean file's result for the forms in which people save and name them."""

import csv
import json
import shutil

import pytest
import yaml
from test_inputs import read

from llm_foundry.alignment.gym import languages
from llm_foundry.data.filters import quality
from llm_foundry.data.filters.fineweb.thresholds import load_thresholds
from llm_foundry.data.formatting.conversion.user_parser import UserParser
from llm_foundry.data.tokenization.contamination.benchmarks import AgainstOptions, iter_texts, read_items
from llm_foundry.evals.benchmarks.catalogue import BenchmarkCatalogue
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.inputs.records import read_records
from llm_foundry.shared.inputs.units import plan_units
from llm_foundry.shared.models.files import resolve_model_folder
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.tools.generation.prompts import read_prompts

from helpers import main, write
from web_helpers import THRESHOLDS

SAYING = "A população não sabe"
TURNS = [{"role": "user", "content": SAYING}, {"role": "assistant", "content": "007"}]


def sheet(path, *rows):
    with path.open("w", encoding="cp1252", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Conversations"], [], *rows])
    return str(path)


def fields(path, **options):
    reading = InputOptions([path], **options)
    return [
        each.fields
        for unit in plan_units(discover_inputs(reading), reading)
        for each in read_records(unit, reading, None)
    ]


def test_a_glob_may_start_in_a_folder_with_brackets(tmp_path):
    for name in ("run [1]", "run 1"):
        write(tmp_path / name / "a.jsonl", [{"text": name}])
    assert read(tmp_path / "run [1]/*.jsonl") == [("a.jsonl/00000/0", "run [1]", {})]
    assert read(tmp_path / "run [12]/*.jsonl")[0][1] == "run 1"


@pytest.mark.parametrize("options", [{"expects": "conversations"}, {"expects": "rows", "text_key": "prompt"}])
def test_a_cell_of_json_turns_is_a_conversation(tmp_path, options):
    path = sheet(tmp_path / "a.csv", ["messages", "tag"], [json.dumps(TURNS), "NA"])
    assert fields(path, **options) == [{"messages": TURNS, "tag": "NA"}]
    with pytest.raises(UserError, match="line 4: the turns in 'messages' are not JSON"):
        fields(sheet(tmp_path / "a.csv", ["messages", "tag"], [TURNS, "NA"]), **options)


def test_pairs_and_prompts_from_a_spreadsheet(tmp_path):
    path = sheet(tmp_path / "a.csv", ["Prompt", " Chosen", "REJECTED"], [SAYING, json.dumps(TURNS[1:]), '[{"a": 1}]'])
    assert fields(path, expects="any") == [{"prompt": SAYING, "chosen": TURNS[1:], "rejected": '[{"a": 1}]'}]
    path = sheet(tmp_path / "b.csv", ["Instruction", "Output"], [SAYING, "NA"])
    assert read_prompts(InputOptions([path], text_key="prompt", expects="rows"), 9) == [TURNS[:1]]


def test_a_benchmarks_options_and_ids_are_known_by_any_spelling(tmp_path):
    path = sheet(tmp_path / "a.csv", ["Item ID", "Text", "Option A"], ["x", SAYING, "NA"])
    ((_, _, row),) = read_items(path, AgainstOptions([path]), download_only=False)
    assert list(iter_texts(row)) == [(SAYING, True), ("NA", False)]


def test_a_path_in_yaml_stays_as_written_or_is_refused(tmp_path):
    def parsed(output):
        config = write(tmp_path / "a.yaml", f"input: a\nlanguage: no\ntasks: 1_000\noutput: {output}".encode())
        return quality.build_parser().parse(["--config", config])

    assert (parsed("2024_01_15").output.name, parsed("007").output.name) == ("2024_01_15", "007")
    assert parsed("a").tasks == 1000
    with pytest.raises(UserError, match="Put it in quotes"):
        parsed("1.10")


def test_english_thresholds_in_upper_case_are_not_replaced_by_the_usual_ones(tmp_path):
    for name in ("ENG_LATN.YML", "por_Latn.yml"):
        write(tmp_path / name, yaml.safe_dump(THRESHOLDS | {"stopwords": ["NA", name]}).encode("utf-16"))
    assert load_thresholds("eng_Latn", tmp_path).stopwords == ["NA", "ENG_LATN.YML"]


def test_a_gym_language_in_upper_case_replaces_the_shipped_one(tmp_path, monkeypatch):
    own = shutil.copytree(languages.find_language_folders()["deu_Latn"], tmp_path / "own [1]/deu_Latn")
    (own / "language.toml").rename(own / "LANGUAGE.TOML")
    write(own / "more.TOML", b'mine = "007"')
    monkeypatch.setenv(languages.FOLDER_VARIABLE, str(own.parent))
    assert languages.load_language("de")["mine"] == "007"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_parser_from_a_windows_editor(tmp_path, encoding):
    path = write(tmp_path / "a.py", f"def parse(row, config):\r\n    return {{'a': '{SAYING}'}}".encode(encoding))
    assert UserParser.load(str(path), None)({}, "1") == (None, {"a": SAYING})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chat_template.jinja", "{{ messages }}".encode("utf-8-sig"), "without a byte-order mark"),
        ("config.json", '{"a": "é"}'.encode("cp1252"), "save it as UTF-8"),
        ("generation_config.json", b'{"eos_token_id": [1, 2],}', "is not valid JSON"),
    ],
)
def test_a_models_file_that_transformers_would_misread_is_refused(tmp_path, name, content, message):
    write(tmp_path / name, content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        resolve_model_folder(str(tmp_path))


@pytest.mark.xdist_group("evals")
def test_a_tag_keeps_every_task_however_it_was_saved(tmp_path):
    from llm_foundry.evals.benchmarks.loading import load_benchmark

    for name in ("a [1].csv", "a 1.csv"):
        write(tmp_path / name, f"text\n{name}\n".encode())
    files = {"a.YAML": "utf-16", "b.yml": "utf-8-sig", "c.yaml": "cp1252", ".ipynb_checkpoints/c.yaml": "utf-8"}
    for name, encoding in files.items():
        data = {"data_files": {"test": str(tmp_path / "a [1].csv")}, "cache_dir": str(tmp_path / "cache")}
        task = {"task": name.split("/")[-1][0], "tag": "own", "dataset_path": "csv", "dataset_kwargs": data}
        task |= {"test_split": "test", "output_type": "loglikelihood_rolling", "description": f"{SAYING} {name}"}
        task |= {"doc_to_text": "text", "doc_to_target": "text"}
        write(tmp_path / "tasks" / name, yaml.safe_dump(task, allow_unicode=True).encode(encoding))
    catalogue = BenchmarkCatalogue([tmp_path / "tasks"], "auto")
    for word, names in {"own": list(files)[:3], "c": ["c.yaml"], str(tmp_path / "tasks/a.YAML"): ["a.YAML"]}.items():
        tasks = load_benchmark(*catalogue.find(word), "auto")["tasks"].values()
        found = sorted((task.config.description, task.eval_docs[0]["text"]) for task in tasks)
        assert found == [(f"{SAYING} {name}", "a [1].csv") for name in names]


@pytest.mark.xdist_group("evals")
@pytest.mark.parametrize("as_the_harness", [False, True])
def test_a_task_definitions_table_keeps_its_text_and_its_labels(tmp_path, caplog, as_the_harness):
    from llm_foundry.evals.benchmarks.loading import load_benchmark

    header = "word,code,price,label,weight,right\n"
    write(tmp_path / "test.csv", f"{header}null,007,1.000,0,1,true\nzwei,8,2.5,1,,false\n".encode())
    write(tmp_path / "train.csv", f"{header}eins,9,1.5,1,0.5,true\n".encode())
    data = {"data_files": {split: str(tmp_path / f"{split}.csv") for split in ("train", "test")}}
    data |= {"cache_dir": str(tmp_path / "cache")} | ({"keep_default_na": True} if as_the_harness else {})
    task = {"task": "own", "dataset_path": "csv", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_choice": ["a", "b"], "doc_to_target": "label"}
    write(tmp_path / "own.yaml", yaml.safe_dump(task | {"doc_to_text": "{{word}} {{code}} {{price}}"}).encode())
    task = load_benchmark(*BenchmarkCatalogue([], "auto").find(str(tmp_path / "own.yaml")), "auto")["tasks"]["own"]
    prompts = ["None 7 1.0", "zwei 8 2.5"] if as_the_harness else ["null 007 1.000", "zwei 8 2.5"]
    assert list(map(task.doc_to_text, task.eval_docs)) == prompts
    assert [(row["label"], row["weight"], row["right"]) for row in task.eval_docs] == [(0, 1, True), (1, None, False)]
    assert ("would change them: code, price." in caplog.text) != as_the_harness


if __name__ == "__main__":
    main(__file__)
