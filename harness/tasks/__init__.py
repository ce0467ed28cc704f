"""The built-in tasks. Each is imported only when a plan names it."""

from importlib import import_module

from harness.task_api.task import Task

VERSION = "2"

TASKS = {
    "benchmark": "harness.tasks.benchmark:Benchmark",
    "choice": "harness.tasks.probing.choice:Choice",
    "exposure": "harness.tasks.probing.exposure:Exposure",
    "leakage": "harness.tasks.leakage.task:Leakage",
    "long-form": "harness.tasks.steering.long_form:LongForm",
    "steering": "harness.tasks.steering.sweep:Steering",
    "transfer": "harness.tasks.steering.transfer:Transfer",
}


def get_builtin_task(name: str) -> type[Task]:
    """Import and return the class of the built-in task `name`."""
    module, _, attribute = TASKS[name].partition(":")
    task: type[Task] = getattr(import_module(module), attribute)
    return task
