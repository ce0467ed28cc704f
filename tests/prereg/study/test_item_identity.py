import random
import unicodedata

import numpy as np
import pandas as pd
import pytest

from prereg.study.item_identity import ItemSet, ItemSetIndex, match_items
from prereg.study.item_tables import read_table
from prereg.study.item_text import ItemText
from prereg.study.locks import DataFile


def generate_items(seed=0, item_count=40, template="Où's the {}?", word_count=3):
    rng = random.Random(seed)

    def generate_words(count):
        return " ".join("".join(rng.choices("abcdefghik", k=5)) for _ in range(count))

    questions = [template.format(generate_words(word_count)) for _ in range(item_count)]
    answers = [generate_words(1) for _ in range(item_count)]
    return pd.DataFrame({"id": range(item_count), "question": questions, "answer": answers})


def load_items(frame, indices=None, **keys):
    options = {"id": ("id",), "cluster": (), "content": None, "delimiter": None} | keys
    file = DataFile(name="items.jsonl", sha256="0", encoding="utf-8", decimal=".", **options)
    table = read_table(file, frame.to_json(orient="records", lines=True).encode(), {})
    return ItemSet(ItemText(table, file), np.arange(len(table)) if indices is None else indices)


def count_matches(first, second):
    """Return the number of matched items in each direction. The index must not hide a match."""
    first, second = load_items(first), load_items(second)
    counts = []
    for items, others in ((first, second), (second, first)):
        counts.append(int(match_items(items, [others]).sum()))
        assert not counts[-1] or ItemSetIndex([others]).find_candidates(items) == {others}
    return counts


def assign_new_ids(frame):
    return frame.assign(id=[f"new{index}" for index in range(len(frame))])


@pytest.mark.parametrize(
    "edit_text",
    [
        str.upper,
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: text.replace("'", "\u2019").replace(" ", "\u00a0\u200b"),
        lambda text: text.replace("'", "").replace("?", " ..."),
        "Q: {}".format,
        "Answer in one word {}".format,
        "Question:\n{}\nAnswer:".format,
    ],
)
def test_cosmetic_edits_match(edit_text):
    items = generate_items()[["id", "question"]]
    edited = assign_new_ids(items.assign(question=items.question.map(edit_text))[::-1])
    assert count_matches(items, edited) == [40, 40]


def test_a_prefixed_subset_matches_among_new_items():
    items = generate_items()
    mixed = pd.concat([items[:3], generate_items(1, template="Why not {}?")])
    assert count_matches(items, assign_new_ids(mixed.assign(question="Q " + mixed.question))) == [
        3,
        3,
    ]


@pytest.mark.parametrize("template", ["Q: {1}", "Answer briefly. {1}", "{0}. {1}", "Q{0}) {1}"])
def test_labelled_or_numbered_items_match_beside_an_item_without_the_prefix(template):
    items, new_items = (generate_items(seed)[["id", "question"]] for seed in (0, 1))
    edited = items.assign(
        question=list(map(template.format, items.id, items.question, strict=True))
    )
    assert count_matches(items, assign_new_ids(pd.concat([edited, new_items[:1]]))) == [40, 40]
    assert count_matches(new_items, edited) == [0, 0]


def test_a_question_that_follows_different_openings_identifies_no_item():
    questions = ["is a larger number than the one before it a prime number?", "is it odd?", "why?"]
    texts = [f"Take the number {number}: {text}" for number in range(40) for text in questions]
    first, second = (pd.DataFrame({"id": range(60), "text": t}) for t in (texts[:60], texts[60:]))
    assert count_matches(first, second) == [0, 0]


def test_two_different_prefixes_match():
    items = generate_items()
    first, second = (items.assign(question=p + items.question) for p in ("Q: ", "Question: "))
    assert count_matches(first, assign_new_ids(second)) == [40, 40]


@pytest.mark.parametrize("first_repeat_count", [1, 3])
def test_repeats_and_other_columns_match(first_repeat_count):
    items = generate_items()
    first, second = (pd.concat([items] * count) for count in (first_repeat_count, 10))
    first = first.assign(
        id=range(len(first)), url=[f"https://a.org/{i}" for i in range(len(first))]
    )
    second = assign_new_ids(second).assign(url=[f"https://b.org/{i}" for i in range(400)])
    assert count_matches(first, second) == [40 * first_repeat_count, 400]


def test_the_same_questions_match_when_another_text_column_differs():
    first, second = (generate_items().assign(hint=generate_items(s).question) for s in (1, 2))
    assert count_matches(first, assign_new_ids(second)) == [40, 40]


def test_unrelated_benchmarks_with_common_ids_answers_and_stems_do_not_match():
    first, second = generate_items(0), generate_items(1)
    second["answer"] = first.answer
    first.loc[3, "question"] = second.loc[9, "question"] = "Which of the following is true?"
    first.loc[3, "answer"], second.loc[9, "answer"] = "first", "second"
    assert count_matches(first, second) == [0, 0]


@pytest.mark.parametrize(
    "templates",
    [
        ("What is the capital of country {}?", "What is the currency of country {}?"),
        ("What is {}-7?", "What is {}*7?"),
        ("Close {} brackets: ( [", "Close {} brackets: [ ("),
    ],
)
def test_other_questions_about_the_same_things_do_not_match(templates):
    first, second = (
        pd.DataFrame({"id": range(30), "question": map(template.format, range(30))})
        for template in templates
    )
    assert count_matches(first, second) == [0, 0]


def test_other_questions_on_the_same_passages_do_not_match():
    passages = list(generate_items(9, 20, word_count=30).question) * 2
    first, second = (generate_items(seed).assign(passage=passages) for seed in (0, 1))
    assert count_matches(first, second) == [0, 0]


def test_ids_decide_where_one_table_has_no_text():
    items = generate_items()
    textless = items[["id"]].assign(topic="high school biology")[:10]
    assert count_matches(items, textless) == [10, 10]
    assert count_matches(items, assign_new_ids(textless)) == [0, 0]
    assert count_matches(items, assign_new_ids(textless.assign(old_id=textless.id))) == [10, 10]


def test_a_common_answer_does_not_join_items_of_one_table():
    items = generate_items(item_count=1000).assign(answer=generate_items(1, 1000).question)
    items.loc[::3, "answer"] = (
        "None of the answers that are listed above is correct for this question"
    )
    is_matched = match_items(load_items(items), [load_items(items, np.arange(200))])
    assert np.flatnonzero(is_matched).tolist() == list(range(200))


def test_the_index_omits_sets_that_share_only_a_common_answer():
    frames = [generate_items(seed) for seed in range(3)]
    for frame in frames:
        frame.loc[:15, "answer"] = "None of the above"
    item_sets = list(map(load_items, frames))
    assert ItemSetIndex(item_sets).find_candidates(load_items(frames[1])) == {item_sets[1]}


def test_items_with_blank_text_match_by_id():
    first, second = generate_items(0)[["id", "question"]], generate_items(1)[["id", "question"]]
    first.loc[[2, 3], "question"] = second.loc[[3, 4], "question"] = ""
    assert count_matches(first, second) == [1, 1]
