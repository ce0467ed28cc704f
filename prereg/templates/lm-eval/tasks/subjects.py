"""Select the questions of each lm-eval task from suite.jsonl."""


def select_culture(dataset):
    return dataset.filter(lambda row: row["task"] == "quiz_culture")


def select_science(dataset):
    return dataset.filter(lambda row: row["task"] == "quiz_science")


def select_world(dataset):
    return dataset.filter(lambda row: row["task"] == "quiz_world")
