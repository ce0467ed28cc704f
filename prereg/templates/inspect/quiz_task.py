"""An Inspect task that asks each question, and looks for its answer in the response."""

from inspect_ai import Task, task
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import includes
from inspect_ai.solver import generate


@task
def quiz(items="quiz.jsonl"):
    """Build the task from `items`, the path of a JSON Lines file that prereg writes."""
    fields = FieldSpec(id="id", input="question", target="answer", metadata=["topic"])
    return Task(dataset=json_dataset(items, fields), solver=generate(), scorer=includes())
