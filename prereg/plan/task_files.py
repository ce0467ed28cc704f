"""Load a custom task from the exact bytes of its Python file that were hashed."""

import sys
import traceback
from types import ModuleType

from harness.errors import InputError
from harness.task_api.task import Task
from prereg.study.locks import StoredFile


def load_task(file: StoredFile, content: bytes) -> type[Task]:
    """Execute `content`, the source of `file`, and return the task class that it defines.

    Raises:
        InputError: if executing it fails, or it does not define exactly one subclass of Task.
    """
    module = ModuleType(f"prereg_task_{file.sha256[:16]}")
    sys.modules[module.__name__] = module  # Dataclasses look up their module here.
    try:
        exec(compile(content, file.name, "exec"), module.__dict__)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file.name]
        line = frames[-1].lineno if frames else getattr(error, "lineno", 1)
        raise InputError(f"{file.name}, line {line}: {type(error).__name__}: {error}") from None
    tasks = [
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, Task)
        and value.__module__ == module.__name__
    ]
    if len(tasks) != 1:
        raise InputError(f"{file.name} must define one subclass of prereg.Task, not {len(tasks)}.")
    return tasks[0]
