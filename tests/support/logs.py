"""Write small logs in the formats of lm-eval and Inspect."""

import json
import random
import time
from datetime import UTC, datetime

TIMESTAMP = "2027-01-02T03-04-05.000006"
CHOICES = ["red", "green", "blue"]


def build_documents(task, count):
    return [
        {
            "question": f"Which color has the {task} sample number {index}?",
            "choices": CHOICES,
            "answer": index % 3,
            "subject": task,
        }
        for index in range(count)
    ]


def generate_scores(count, accuracy, seed):
    """Return `count` 0/1 scores in random order, whose mean is `accuracy`."""
    scores = [float(index < round(accuracy * count)) for index in range(count)]
    random.Random(seed).shuffle(scores)
    return scores


def write_lm_eval_logs(directory, model, tasks, num_fewshot=0, backend="hf", documents=None):
    """Write one run. `tasks` maps each task to {"METRIC,FILTER": scores}. Returns `directory`."""
    directory.mkdir(parents=True)
    results = {"results": {}, "configs": {}, "versions": {}, "n-samples": {}, "n-shot": {}}
    for task, metrics in tasks.items():
        count = len(next(iter(metrics.values())))
        task_documents = (documents or {}).get(task) or build_documents(task, count)
        samples = [
            {"doc_id": index, "doc": document, "target": str(document["answer"]), "resps": []}
            | {"filtered_resps": [], "filter": key.split(",")[1], key.split(",")[0]: scores[index]}
            for key, scores in metrics.items()
            for index, document in enumerate(task_documents)
        ]
        lines = "".join(json.dumps(sample) + "\n" for sample in samples)
        (directory / f"samples_{task}_{TIMESTAMP}.jsonl").write_text(lines)
        results["results"][task] = {key: sum(scores) / count for key, scores in metrics.items()}
        names = dict.fromkeys(key.split(",")[0] for key in metrics)
        metric_list = [{"metric": name, "aggregation": "mean"} for name in names]
        results["configs"][task] = {"metric_list": metric_list}
        results["n-samples"][task] = {"original": count, "effective": count}
        results["n-shot"][task] = num_fewshot
    config = {"model": backend, "model_args": {"pretrained": model} if model else {}}
    results |= {"config": config, "date": time.time()}
    (directory / f"results_{TIMESTAMP}.json").write_text(json.dumps(results))
    return directory


def write_inspect_log(path, model, epoch_scores, reducer="mean", reduce=None, status="success"):
    """Write a JSON log whose item i has the scores `epoch_scores[i]`. Returns `path`."""
    now = datetime.now(UTC).isoformat()
    samples = [
        {"id": index, "epoch": epoch, "input": f"What follows {index}?", "target": str(index + 1)}
        | {"scores": {"match": {"value": score}}}
        for index, scores in enumerate(epoch_scores)
        for epoch, score in enumerate(scores, start=1)
    ]
    reduced = [
        {"sample_id": index, "value": reduce(scores) if reduce else sum(scores) / len(scores)}
        for index, scores in enumerate(epoch_scores)
    ]
    config = {"epochs": len(epoch_scores[0]), "epochs_reducer": [reducer]}
    log = {
        "version": 2,
        "status": status,
        "eval": {"created": now, "task": "count", "model": model, "config": config},
        "samples": samples,
        "reductions": [{"scorer": "match", "reducer": reducer, "samples": reduced}],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(log))
    return path
