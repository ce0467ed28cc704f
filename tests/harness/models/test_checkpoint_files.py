"""The listed files are those that can change an output, and no others."""

import re
from pathlib import Path

import pytest
import transformers

from harness.errors import InputError
from harness.models.checkpoint_files import is_metadata_file, list_output_files
from tests.support.checkpoints import move_weights_to_shard, update_config
from tests.support.tiny_models import save_tiny_adapter

METADATA = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
IRRELEVANT = ("README.md", "LICENSE.txt", "trainer_state.json", "consolidated.safetensors")


def test_every_vocabulary_file_of_transformers_is_listed():
    paths = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    sources = "\n".join(path.read_text("utf-8") for path in paths)
    definitions = re.findall(r"^VOCAB_FILES_NAMES = \{(.*?)\}", sources, re.DOTALL | re.MULTILINE)
    names = set(re.findall(r':\s*"([^"]+\.\w+)"', " ".join(definitions)))
    assert "merges.txt" in names
    assert [name for name in names if not is_metadata_file(name)] == []


def test_shards_and_templates_in_subdirectories_are_listed_and_other_files_are_not(directory):
    move_weights_to_shard(directory, "shards/part.safetensors")
    template = "additional_chat_templates/default.jinja"
    for name in (*IRRELEVANT, template, "onnx/config.json", "shards/unused.safetensors"):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("{}")
    expected = [*METADATA, template, "model.safetensors.index.json", "shards/part.safetensors"]
    assert list_output_files(directory) == sorted(expected)


def test_a_config_can_name_its_own_weights(directory):
    (directory / "other.safetensors").touch()
    update_config(directory, transformers_weights="other.safetensors")
    assert list_output_files(directory) == sorted([*METADATA, "other.safetensors"])


def test_an_adapter_has_two_files_even_beside_a_tokenizer(directory, tmp_path):
    adapter = save_tiny_adapter(tmp_path / "lora", directory)
    (adapter / "tokenizer.json").touch()
    assert list_output_files(adapter) == ["adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("shard_name", ["../outside.safetensors", "pickled.bin"])
def test_a_shard_outside_the_directory_or_not_in_safetensors_is_refused(directory, shard_name):
    move_weights_to_shard(directory, shard_name)
    with pytest.raises(InputError, match=re.escape(shard_name)):
        list_output_files(directory)
