import pytest

from prereg.readers import LogMetadata


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("org/base-7b", "org/base-7b"),
        ("./checkpoints/final", "./checkpoints/final"),
        ("hf/org/base-7b", "hf/org/base-7b"),
        ("openai:gpt-4o", "openai:gpt-4o"),
        ("/home/user/final/", "final"),
        ("~/final", "final"),
        ("hf//home/user/final", "hf/final"),
        ("C:\\Users\\user\\final", "final"),
    ],
)
def test_a_model_name_holds_no_absolute_path(model, expected):
    assert LogMetadata(model=model).to_dict() == {"model": expected}


def test_settings_that_are_not_numbers_are_omitted():
    assert LogMetadata(revision="", seed="none", temperature=0).to_dict() == {"temperature": 0}
