"""The suites on rows in their published schemas, and users' own files."""

import json

import pytest

from llm_foundry.evals.benchmarks import custom_tasks
from llm_foundry.evals.benchmarks.catalogue import SUITES, TASKS, BenchmarkCatalogue, read_suite
from llm_foundry.evals.benchmarks.custom_tasks import read_items
from llm_foundry.evals.benchmarks.definitions import DefinitionIndex, index_harness_tasks
from llm_foundry.evals.benchmarks.loading import load_benchmark
from llm_foundry.evals.scoring import harness
from llm_foundry.evals.scoring.settings import EvalSettings
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.lm_eval_compat import patch_task_loading

from evals_helpers import CHOICE, RUN, SAYINGS, definition, planned, published, quiz, result_of, scores
from helpers import CORPUS, call, main, needs_corpus, read_jsonl, refused, run, write

pytestmark = pytest.mark.xdist_group("evals")
LANGUAGES = {"portuguese": "pt", "hindi": "hi", "bengali": "bn"}
# What the first fixture row's right answer reads as, where that is not its second text or the letter B.
RIGHT = {
    **dict.fromkeys(("faquad_nli", "hatebr", "hate_speech_pt"), "Sim"),
    **dict.fromkeys(("assin_entailment", "assin_paraphrase", "assin2_rte"), f"certo? Sim, {SAYINGS['pt'][1]}"),
    **dict.fromkeys(("iitp_movie_reviews_hi", "iitp_product_reviews_hi"), "सकारात्मक"),
    **dict.fromkeys(("calame_pt", "lambada_openai_mt_stablelm_pt"), " leite"),
    "tweetsentbr": "Positivo",
    "indicxnli_hi": "हाँ",
    "boolqa_bn": "no",
    "assin2_sts": "1.5",
}


@pytest.mark.parametrize("suite", LANGUAGES)
def test_every_benchmark_of_a_suite_runs_on_its_published_schema(suite, base_model, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", published(LANGUAGES[suite]))
    run(RUN, model=base_model, benchmarks=suite, output=tmp_path, limit=2, max_length=4096)
    found = {key[2:]: row for key, row in scores(tmp_path).items()}
    for benchmark in BenchmarkCatalogue([], "utf-8").find(suite):
        row = found[benchmark.name, benchmark.suite_entry.metric]
        shots = 0 if benchmark.name.startswith("global_piqa") else 5
        assert (row["value"] is not None, row["shots"], row["items"], row.get("bad_labels")) == (True, shots, 2, None)
        (task,) = load_benchmark(benchmark, "utf-8")["tasks"].values()
        right = task.doc_to_target(first := task.eval_docs[0])
        if task.OUTPUT_TYPE == "multiple_choice":
            choices = task.doc_to_choice(first)
            right = choices[right] if isinstance(right, int) else right
            assert benchmark.suite_entry.chance in (None, pytest.approx(1 / len(choices), abs=1e-3)), benchmark.name
        assert right.endswith(RIGHT.get(benchmark.name, ("B", SAYINGS[LANGUAGES[suite]][1]))), benchmark.name


def test_no_item_is_shown_its_own_answer_and_other_prompts_are_the_harnesss(monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", published("hi"))
    (benchmark,) = BenchmarkCatalogue([], "utf-8").find("global_piqa_nonparallel_cloze_hin_deva")
    (stock,), (ours,) = (load_benchmark(benchmark, "utf-8")["tasks"].values() for _ in range(2))
    stock.set_fewshot_seed(seed=EvalSettings.seed)
    harness._configure(ours, EvalSettings(num_fewshot=4))
    leaks = []
    for row in stock.eval_docs:
        theirs, prompt = (task.fewshot_context(doc=row, num_fewshot=4) for task in (stock, ours))
        leaks.append(theirs.count(row["prompt"]) > 1)
        assert (prompt.count(row["prompt"]), prompt.count("\n\n")) == (1, theirs.count("\n\n"))
        assert (prompt == theirs) != leaks[-1]
    assert any(leaks) and not all(leaks)


def test_suites_name_only_tasks_that_exist_and_ours_hide_none_of_the_harness():
    ours = DefinitionIndex([TASKS]).names()
    listed = {name for path in SUITES.glob("*.toml") for name in read_suite(path)}
    assert ours <= listed <= ours | index_harness_tasks().keys()
    assert not ours & index_harness_tasks().keys()


@pytest.mark.full
def test_the_quick_list_of_names_agrees_with_the_harness_own_index():
    from lm_eval.tasks import TaskManager

    index = TaskManager().task_index
    assert not index.keys() - index_harness_tasks().keys()
    files = {name: path for name, path in index_harness_tasks().items() if path and name in index}
    assert not {name for name, path in files.items() if index[name].yaml_path != path}


def test_download_only_keeps_data_for_offline_nodes_also_behind_a_loading_script(base_model, tmp_path, monkeypatch):
    asked = []

    def hub(path, name=None, **arguments):
        if "hate" in str(name).lower():
            raise RuntimeError("Dataset scripts are no longer supported, but found portuguese_benchmark.py")
        asked.append(arguments)
        return published("pt")(path, name, **arguments)

    def offline(*_, **__):
        raise ConnectionError("Offline mode is enabled")

    flags = {"model": base_model, "benchmarks": ["hatebr", "calame_pt"], "output": tmp_path, "num_fewshot": 0}
    monkeypatch.setattr("datasets.load_dataset", hub)
    run(RUN, **flags, download_only=True)
    assert asked[0] == {"revision": "refs/convert/parquet", "data_dir": "HateBR_offensive_binary"}
    monkeypatch.setattr("datasets.load_dataset", offline)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run(RUN, **flags)
    assert {key[2]: row["items"] for key, row in scores(tmp_path).items()} == {"hatebr": 8, "calame_pt": 7}
    assert "with --download-only" in call(RUN, **flags | {"benchmarks": "enem"})[1]


def test_a_users_suite_with_a_group_a_tag_and_a_file(base_model, tmp_path):
    own, out = tmp_path / "own", tmp_path / "out"
    for name, rows in {"a": quiz(3), "b": quiz(6, 1), "c": [*quiz(2), quiz(3)[2] | {"answer": 4}]}.items():
        definition(own, name, rows, **CHOICE, tag="tagged" if name == "c" else [])
    group = {"group": "both", "task": ["a", "b"], "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}]}
    write(own / "both.yaml", json.dumps(group).encode())
    write(own / "more/mine.jsonl", quiz(4))
    suite = write(own / "s.toml", b'shots = 1\n[benchmarks]\nboth = {}\ntagged = {}\n"more/mine.jsonl" = {shots = 3}\n')
    flags = {"model": base_model, "benchmarks": suite, "include_path": own, "output": out}
    run(RUN, **flags)
    found = {key[2]: row for key, row in scores(out).items() if key[3] == "acc"}
    assert {name: row["shots"] for name, row in found.items()} == {"a": 1, "b": 1, "both": 1, "c": 1, "mine": 3}
    assert found["both"]["value"] == pytest.approx((found["a"]["value"] + 2 * found["b"]["value"]) / 3)
    assert (result_of(out, "both")[0]["shown"], found["c"]["bad_labels"]) == (["both"], 1)
    definition(own, "b", quiz(6, 2), **CHOICE, tag=[])
    assert planned(**flags)["missing"] == {str(base_model): ["both"]}
    write(suite, b"[benchmarks]\nboth = {chanse = 0.5}\n")
    assert "Did you mean 'chance'?" in refused(RUN, **flags)


def test_an_item_is_not_among_its_own_examples_and_its_text_is_no_template(tmp_path):
    rows = [{"question": f"{{{{ 6 * 7 }}}} [{n}]", "choices": ["007", "{% no %}"], "answer": "B"} for n in range(3)]
    (benchmark,) = BenchmarkCatalogue([], "utf-8").find(str(write(tmp_path / "odd.jsonl", rows)))
    (task,) = load_benchmark(benchmark, "utf-8")["tasks"].values()
    for row in task.eval_docs:
        prompt = task.fewshot_context(doc=row, num_fewshot=2)
        assert (prompt.count(row["question"]), prompt.count("] {% no %}\n\n"), prompt.count("6 * 7")) == (1, 2, 3)


def test_a_users_file_comes_before_a_suite_or_a_task_of_its_name_and_keeps_its_passage(tmp_path):
    for name in ("portuguese", "enem", "piqa"):
        path = write(tmp_path / f"{name}.csv", b"Context,Question,Answer\nIt rains.,Is it wet?,yes\n")
        assert [each.data for each in BenchmarkCatalogue([tmp_path], "utf-8").find(name)] == [path]
    assert read_items(path, "utf-8") == ("generate_until", [{"question": "It rains.\nIs it wet?", "answer": "yes"}])


@pytest.mark.full
def test_a_group_of_the_harness_is_one_task_of_a_report(base_model, tmp_path, monkeypatch):
    import datasets

    rows = datasets.Dataset.from_list(quiz(5))
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: datasets.DatasetDict(dev=rows, test=rows))
    run(RUN, model=base_model, benchmarks="mmlu", output=tmp_path / "out", limit=2, num_fewshot=0)
    run("evals/report", input=tmp_path / "out", output=tmp_path / "report")
    result, items = result_of(tmp_path / "out", "mmlu")
    assert result["tasks"]["mmlu"]["metrics"]["acc"]["value"] == pytest.approx(
        sum(item["values"]["acc"] for item in items) / (2 * 57)
    )
    assert [task["name"] for task in json.loads((tmp_path / "report/report.json").read_text())["tasks"]] == ["mmlu"]


CLEAN = [
    {"question": "Onde fica Belém?", "choices": ["Pará", "Acre", "Piauí"], "answer": 0},
    {"question": "Dois, e dois", "choices": ["três", "NA"], "answer": 1},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'question,A,B,C,answer\nOnde fica Belém?,Pará,Acre,Piauí,A\n"Dois, e dois",três,NA,,B\n'),
        (
            "a.CSV",
            "\ufeffProva;;;;\r\nQuestion;Option A;Option B;Option C;Correct answer\r\n;;;;\r\n"
            "Onde fica Belém?;Pará;Acre;Piauí;a)\r\nDois, e dois; três ;NA;;b\r\n",
        ),
        (
            "a.tsv",
            "prompt\tchoice1\tchoice2\tchoice3\tlabel\n"
            "Onde fica Belém?\tPará\tAcre\tPiauí\t1\nDois, e dois\ttrês\tNA\t\t2\n",
        ),
        (
            "a.csv",
            "question|choices|answer\nOnde fica Belém?|['Pará', 'Acre', 'Piauí']|pará\n"
            "Dois, e dois|['três', 'NA']|NA\n",
        ),
        ("a.jsonl", "\n".join(map(json.dumps, CLEAN))),
        (
            "a.json",
            json.dumps(
                [row | {"choices": {"text": row["choices"]}, "answer": "AB"[row["answer"]]} for row in CLEAN], indent=1
            ),
        ),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_items(name, content, tmp_path):
    assert read_items(write(tmp_path / name, content.encode()), "utf-8") == ("multiple_choice", CLEAN)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"question,A,B,answer\nq,x,y,A\nr,x,y,C\n", "line 3: the answer 'C' names none of its 2 choices"),
        ("a.csv", b"question,A,B,C,answer\nq,x,y,z,1\nr,x,y,z,2\n", "numbers from 0 or numbers from 1"),
        ("a.csv", b"question,A,B,answer\nq,2,1,2\nr,2,1,1\n", "numbers from 1 or the choices' own text"),
        ("a.csv", b"question,A,B,C,answer\nq,x,,z,A\n", "line 2 has an empty choice"),
        ("a.csv", b"question,A,B,D,answer\nq,x,y,z,A\n", "skip a letter or a number"),
        ("a.csv", b"question,A,B,answer\nq,x,y,\n", "line 2 has no answer"),
        ("a.csv", b"question,first,second,answer\nq,x,y,A\n", "no choices under a known name"),
        ("a.jsonl", b'{"question": "q", "opcoes": ["x", "y"], "answer": 0}\n', "no choices under a known name"),
        ("a.csv", b"question,opa,opb,answer\nq,x,y,1\n", "no choices under a known name"),
        ("a.csv", b"question,distractor1,distractor2,correct_answer\nq,x,y,z\n", "no choices under a known name"),
        ("a.csv", b'question,opcoes,answer\nq,"[1, 2]",0\n', "no choices under a known name"),
        ("a.jsonl", b'{"question": "q", "opcoes": {"A": "x", "B": "y"}, "answer": "x"}', "no choices under a known"),
        ("a.csv", b"text,A,B,label\nq,x,y,A\n", "has no question"),
        ("a.csv", b"question,A,B,answer,label\nq,x,y,,B\n", "line 2 has no answer"),
        ("a.csv", b"frage,A,B,antwort\nq,x,y,A\n", "no known header"),
        ("a.csv", b"question,A,B,answer\n\xd0\xba\xd0,x,y,A\n", "use --encoding"),
        ("a.jsonl", b'{"question": "q", "choices": "x or y", "answer": 0}\n', "must be a list"),
        ("a.jsonl", b'{"text": "q", "choices": ["x", "y"], "answer": 0}\n', "has no question"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n{"text": "b"}\n', "line 2: invalid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2 has no text"),
        ("a.txt", b"\n", "holds no questions and no text"),
        ("a.txt", b"long " * 300, "above the limit"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr("llm_foundry.evals.benchmarks.rows.MAX_BYTES", 1000)
    with pytest.raises(UserError, match=message):
        read_items(write(tmp_path / name, content), "utf-8")


def test_choices_follow_their_labels_and_numbers_that_could_count_from_either_are_refused(tmp_path, base_model):
    row = {"question": "q", "choices": {"text": ["y", "x"], "label": ["B", "A"]}, "answerKey": "A"}
    (item,) = read_items(write(tmp_path / "a.jsonl", [row]), "utf-8")[1]
    assert item["choices"][item["answer"]] == "x"
    path = write(tmp_path / "b.jsonl", [{"question": "q", "choices": ["x", "y"], "answer": 1}])
    assert "from 0 or numbers from 1" in call(RUN, model=base_model, benchmarks=path, output=tmp_path / "out")[1]


SUMS = [
    {"question": f"What is {n} and {n}?", "answer": f"{n} + {n} = {2 * n}\n\nSo.\n#### {2 * n}"} for n in range(1, 8)
]


class Scripted:
    """The harness's model, with these replies."""

    rank, world_size, tokenizer = 0, 1, None

    def __init__(self, replies):
        self.replies, self.asked = replies, []

    def generate_until(self, requests):
        self.asked += [request.args for request in requests]
        self.counts.update(requests=len(requests))
        return [self.replies[request.doc_id] for request in requests]


def run_scripted(path, replies, **settings):
    (benchmark,) = BenchmarkCatalogue([], "utf-8").find(str(path))
    result, items = harness.run_benchmark(model := Scripted(replies), benchmark, EvalSettings(**settings), "utf-8")
    return result, items, model.asked


def test_worked_answers_are_shown_as_examples_and_scored_on_the_final_one(tmp_path):
    replies = [
        " 1 + 1 = 2\n#### 2",
        r" So $\boxed{4}$.",
        " 3 + 3 = 6\nSo there are 6 of them, not 7",
        " 8 or 9",
        " 10i",
    ]
    replies += [" First 6, then 6 more.\nThat makes 12.", " #### 9^9^9^9"]
    result, items, asked = run_scripted(write(tmp_path / "sums.jsonl", SUMS), replies)
    assert [item["values"]["exact_match"] for item in items] == [1, 1, 0, 0, 0, 1, 0]
    assert [item["target"] for item in items] == [str(2 * n) for n in range(1, 8)]
    assert (result["counts"]["no_answer"], result["counts"]["timeouts"]) == (2, 1)
    for row, (prompt, settings) in zip(SUMS, asked, strict=True):
        shown = [each for each in SUMS if f"Question: {each['question']}\nAnswer: {each['answer']}\n\n" in prompt]
        assert len(shown) == 5 and row not in shown and prompt.endswith(f"Question: {row['question']}\nAnswer:")
        assert (settings["until"], settings["max_gen_toks"]) == (["Question:"], 512)


@pytest.mark.parametrize(
    ("rows", "reply", "shown"),
    [
        ([{"problem": "Halve it.", "solution": r"It is half of the turn, $\boxed{\pi}$."}], "So it is π.", "the turn"),
        (
            [{"problem": "Halve it.", "solution": "Take\nhalf.", "answer": r"\frac12"}],
            "Answer: 0.5",
            "half.\n#### \\frac12",
        ),
        (
            [{"question": "Metade?", "answer": "Divida 5 por 2.\nResposta: 2,5"}],
            "Resposta: 2,50\nDividi 5 por 2.",
            "por 2",
        ),
        ([{"question": "How many?", "answer": "1,000"}], "1000.", "How many? 1,000"),
    ],
)
def test_maths_is_judged_by_value_in_any_layout(rows, reply, shown, tmp_path):
    rows = [
        *rows,
        {key: f"Again: {value}" if key in ("question", "problem") else value for key, value in rows[0].items()},
    ]
    _, items, asked = run_scripted(write(tmp_path / "a.jsonl", rows), [reply, "25"], num_fewshot=1)
    assert [item["values"]["exact_match"] for item in items] == [1, 0]
    assert shown in asked[0][0]


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (["It rained.\nSo it is wet."] * 3, "line 1 has an answer of several lines"),
        (["1 + 1\n#### 2", "2 + 2\n#### 4", "I do not know.\nSorry about that."], "line 3: its solution has no final"),
        (["2,5", "3,5", "1.250"], "line 3: the file has decimal commas"),
    ],
)
def test_an_answer_that_no_reply_could_give_is_refused(answers, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_items(write(tmp_path / "a.jsonl", [{"question": "Well?", "answer": each} for each in answers]), "utf-8")


def test_a_score_of_maths_by_exact_match_is_not_served_and_other_scores_are(base_model, tmp_path, monkeypatch):
    codes = [{"question": f"Agent {n}?", "answer": f"00{n}"} for n in range(2)]
    files = [write(tmp_path / "sums.jsonl", SUMS[:2]), write(tmp_path / "codes.jsonl", codes)]
    flags = {
        "model": base_model,
        "benchmarks": files,
        "output": tmp_path / "out",
        "max_new_tokens": 2,
        "num_fewshot": 0,
    }
    with monkeypatch.context() as earlier:
        items = [{"question": row["question"], "answer": row["answer"]} for row in codes]
        earlier.setattr(custom_tasks, "_parse_items", lambda *_: ("generate_until", items))
        run(RUN, **flags)
    assert planned(**flags)["missing"] == {str(base_model): ["sums"]}
    run(RUN, **flags)
    assert [result_of(tmp_path / "out", name)[0]["tasks"][name]["version"] for name in ("sums", "codes")] == ["2", "1"]
    assert not planned(**flags)["missing"]


@needs_corpus
def test_gsm8k_as_a_file_has_the_prompts_and_scores_of_the_harnesss_task(full, monkeypatch):
    import datasets

    rows = read_jsonl(path := CORPUS / "eval/gsm8k_test.jsonl.gz")
    split = datasets.Dataset.from_list(rows)
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: datasets.DatasetDict(train=split, test=split))
    # A third are right, a third have another problem's solution, and a third a digit more.
    replies = [[row["answer"], rows[n - 1]["answer"], row["answer"] + "1"][n % 3] for n, row in enumerate(rows)]
    (_, ours, asked), (_, theirs, stock) = (
        run_scripted(each, replies, limit=None if full else 90, num_fewshot=0) for each in (path, "gsm8k")
    )
    assert [prompt for prompt, _ in asked] == [prompt for prompt, _ in stock]
    scores = [item["values"]["exact_match"] for item in ours]
    assert scores == [item["values"]["exact_match,strict-match"] for item in theirs]
    assert 0.33 <= sum(scores) / len(scores) < 0.37


def test_a_folder_of_text_and_a_stages_output_are_documents(tmp_path):
    for name in "ab":
        write(tmp_path / f"raw/{name}.txt", f"Texto {name}.\r\nFim.\r\n".encode())
    run("data/formatting/convert", input=tmp_path / "raw", output=tmp_path / "stage")
    expected = ("loglikelihood_rolling", [{"text": f"Texto {name}.\nFim."} for name in "ab"])
    assert read_items(tmp_path / "raw", "utf-8") == read_items(tmp_path / "stage", "utf-8") == expected


def test_loading_restores_the_libraries_also_when_a_private_name_is_gone(monkeypatch):
    import datasets
    from lm_eval.tasks import _index, _yaml_loader

    def state():
        return datasets.load_dataset, vars(_index.TaskIndex)["_iter_yaml_files"]

    before = state()
    with patch_task_loading():
        assert set(state()).isdisjoint(before)
    assert state() == before
    monkeypatch.delattr(_yaml_loader, "yaml")
    with pytest.raises(UserError, match="lm_eval has no"), patch_task_loading():
        pass
    assert state() == before


if __name__ == "__main__":
    main(__file__)
