"""Recognize the files that tools write next to their per-item results."""

from prereg.readers.input_file import InputFile

LM_EVAL_KEYS = ("results", "configs", "versions")
LIGHTEVAL_KEYS = ("config_general", "results")
EVERY_EVAL_EVER_KEYS = ("evaluation_id", "evaluation_results", "model_info")

_HELM_ADVICE = "Import HELM's per_instance_stats.json from the same directory."
_ADVICE_BY_KEYS = {
    LM_EVAL_KEYS: "Import the samples_*.jsonl files that lm-eval writes with --log_samples.",
    LIGHTEVAL_KEYS: "Import the details_*.parquet files that lighteval writes with --save-details.",
    EVERY_EVAL_EVER_KEYS: "Import the file that its detailed_evaluation_results names.",
    ("adapter_spec",): _HELM_ADVICE,
    ("name", "tags", "definition_path"): _HELM_ADVICE,
}


def get_summary_advice(file: InputFile) -> str | None:
    """Return which file to import instead of `file`, or None if `file` is not a known summary."""
    if isinstance(file.document, list) and file.document:
        statistic = file.document[0]
        if isinstance(statistic, dict) and {"name", "count", "sum_squared"} <= statistic.keys():
            return _HELM_ADVICE
    return next((advice for keys, advice in _ADVICE_BY_KEYS.items() if file.has_keys(*keys)), None)
