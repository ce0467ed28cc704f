"""The benchmark task beside lm-eval's `hf` back end: whole commands, with equal scores."""

import json
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import prereg
from benchmarks.subject import SMALL_MODEL
from benchmarks.timing import Comparison, time_command

PROMPT = "Question: {question}\nAnswer:"
EXAMPLES = "".join(
    f"Question: What is {n} plus {n}? Answer with a number.\nAnswer: {2 * n}\n\n" for n in range(5)
)
FILTERS = {"first_word": {"pattern": r"(\w+)"}, "last_word": {"pattern": r"(\w+)", "take": "last"}}
GENERATED = {"max_tokens": 16, "until": ["\n", "."], "filters": FILTERS}
PEER_BATCHES = (8, 32)


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    jobs = {
        "multiple choice": ({"prompt": PROMPT, "choices": "choices"}, 2),
        "multiple choice, 5-shot": ({"prompt": EXAMPLES + PROMPT, "choices": "choices"}, 2),
        "generated answers": ({"prompt": PROMPT, **GENERATED}, None),
    }
    for job, (settings, target) in jobs.items() if find_spec("lm_eval") else ():
        with tempfile.TemporaryDirectory() as directory:
            study = Path(directory)
            count = write_study(study, settings, 1 if quick or "shot" in job else 8)
            seconds = (
                time_command("prereg", "lock", study)[0] + time_command("prereg", "run", study)[0]
            )
            peer_seconds, log, batch = min(
                (*run_lm_eval(study, settings, n), n) for n in PEER_BATCHES
            )
            _assert_same_scores(study, log)
            peer = f"lm-eval by {batch}"
            yield Comparison(f"{job}, {count} items", seconds, peer, peer_seconds, target)


def write_study(study: Path, settings: dict[str, Any], copies: int) -> int:
    """Write `copies` of the quiz, each with its own question prefix; return the item count."""
    prereg.init(study, template="benchmark")
    quiz = [json.loads(line) for line in (study / "quiz.jsonl").read_text().splitlines()]
    items = [
        item
        | {
            "id": len(quiz) * copy + n,
            "question": f"({n}.{copy}) {item['question']}" if copy else item["question"],
        }
        for copy in range(copies)
        for n, item in enumerate(quiz)
    ]
    (study / "quiz.jsonl").write_text("\n".join(map(json.dumps, items)))
    run = {
        "task": "benchmark",
        "model": {"name": SMALL_MODEL},
        "items": {"path": "quiz.jsonl"},
        "chat": False,
    }
    test = {
        "name": "score",
        "measure": "correct",
        "for_each": ["filter"] if "filters" in settings else [],
    }
    plan = {
        "prereg": 1,
        "runs": {"quiz": run | settings},
        "families": {"all": {"run": "quiz", "tests": [test]}},
    }
    (study / "prereg.yaml").write_text(json.dumps(plan))
    return len(items)


def run_lm_eval(study: Path, settings: dict[str, Any], batch: int) -> tuple[float, Path]:
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(study / "quiz.jsonl")},
            "cache_dir": str(study),
        },
        "test_split": "test",
        "doc_to_text": settings["prompt"].replace("{", "{{").replace("}", "}}"),
    }
    if "choices" in settings:
        task |= {"output_type": "multiple_choice", "doc_to_choice": "choices"}
        task |= {"doc_to_target": "{{choices.index(answer)}}"}
        task |= {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
    else:
        task |= {"output_type": "generate_until", "doc_to_target": "answer"}
        task |= {"metric_list": [{"metric": "exact_match"}]}
        task["generation_kwargs"] = {
            "until": settings["until"],
            "max_gen_toks": settings["max_tokens"],
        }
        task["filter_list"] = [
            {
                "name": name,
                "filter": [
                    {
                        "function": "regex",
                        "regex_pattern": rule["pattern"],
                        "group_select": -1 if "take" in rule else 0,
                    },
                    {"function": "take_first"},
                ],
            }
            for name, rule in settings["filters"].items()
        ]
    (study / "tasks").mkdir(exist_ok=True)
    (study / "tasks/quiz.yaml").write_text(json.dumps(task))
    seconds, _, _ = time_command(
        *("lm_eval", "--model", "hf", "--model_args", f"pretrained={SMALL_MODEL},dtype=float32"),
        *("--tasks", study / "tasks/quiz.yaml", "--batch_size", batch, "--device", "cpu"),
        *("--log_samples", "--output_path", study / f"logs-{batch}"),
    )
    return seconds, next(study.glob(f"logs-{batch}/*/samples_*.jsonl"))


def _assert_same_scores(study: Path, log: Path) -> None:
    stored_rows = {
        (row.item, getattr(row, "filter", "none")): row for row in prereg.rows(study).itertuples()
    }
    names = {"acc": "correct", "acc_norm": "correct_normalised", "exact_match": "correct"}
    for sample in map(json.loads, log.read_text().splitlines()):
        row = stored_rows.pop((str(sample["doc_id"]), sample["filter"]))
        for metric in sample["metrics"]:
            assert sample[metric] == getattr(row, names[metric]), (sample, row)
    assert not stored_rows
