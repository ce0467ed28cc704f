"""Small random models and adapters, built offline and saved as transformers and peft save them."""

from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CONTEXT_LENGTH, VOCABULARY_SIZE = 1024, 360
BOS, EOS, PAD = "<s>", "</s>", "<pad>"
SPECIAL_IDS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
CORPUS = """Context: The capital of France is Paris. The capital of Italy is Rome.
Question: What is the capital of Spain? Which of these is the right answer?
Answer: It is Madrid, and that is true. Yes or no, one or the other.
system: You are a helpful assistant. user: Tell me about the sea. assistant: The sea is blue."""


def build_tiny_tokenizer(*, pairs=False, chat_template=None):
    """Return a byte-level BPE that adds BOS, and with `pairs` EOS too, as BART does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=[BOS, EOS, PAD],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A {EOS}" if pairs else f"{BOS} $A",
        pair=f"{BOS} $A {EOS} {EOS} $B {EOS}" if pairs else f"{BOS} $A $B",
        special_tokens=[(BOS, 0), (EOS, 1)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=BOS,
        eos_token=EOS,
        pad_token=PAD,
        model_max_length=CONTEXT_LENGTH,
        chat_template=chat_template,
    )


def save_tiny_model(
    directory, architecture="llama", *, layers=6, seed=0, chat_template=None, **config
):
    """Save the model of `build_tiny_model` with a tokenizer that has `chat_template`."""
    model = build_tiny_model(architecture, layers, seed=seed, **config)
    return _save_model(directory, model, build_tiny_tokenizer(chat_template=chat_template))


def build_tiny_model(architecture, layers, *, seed=0, **config):
    """Return a causal model of width 32. `architecture` is a transformers model type."""
    shape = {"num_hidden_layers": layers}
    if architecture not in ("gpt2", "gpt_neox"):
        shape |= {"num_key_value_heads": 2, "head_dim": 8}
    return _build_model(transformers.AutoModelForCausalLM, architecture, seed, shape | config)


def save_model_of_few_words(directory, model_directory, *words):
    """Save a copy of a model that generates only the tokens of `words`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    token_ids = [tokenizer(word)["input_ids"][-1] for word in words]
    with torch.no_grad():
        weights = model.lm_head.weight[token_ids].clone()
        # One of two opposite logits is always above those of the other tokens, which are 0.
        weights[1] = -weights[0]
        model.lm_head.weight.zero_()
        model.lm_head.weight[token_ids] = weights
    return _save_model(directory, model, tokenizer)


def save_tiny_embedder(directory):
    model = _build_model(transformers.AutoModel, "bert", 0, {"num_hidden_layers": 2})
    return _save_model(directory, model, build_tiny_tokenizer(pairs=True))


def save_tiny_classifier(directory):
    labels = ["entailment", "neutral", "contradiction"]
    config = {
        "encoder_layers": 2,
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "init_std": 0.5,
        "decoder_start_token_id": SPECIAL_IDS["eos_token_id"],
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
    }
    model = _build_model(transformers.AutoModelForSequenceClassification, "bart", 0, config)
    # With its logits centered on random inputs, it predicts every label for some input.
    noise = np.random.default_rng(0).integers(3, VOCABULARY_SIZE, (32, 40))
    with torch.no_grad():
        ids = torch.tensor([[0, *row[:15], 1, 1, *row[15:], 1] for row in noise])
        model.classification_head.out_proj.bias -= model(ids).logits.mean(0)
    return _save_model(directory, model, build_tiny_tokenizer(pairs=True))


def save_tiny_adapter(directory, model_directory, *, seed=0, **config):
    """Save a random LoRA adapter for a saved causal model, large enough to change its logits."""
    import peft

    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | config
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
        lora = peft.LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **config)
        peft.get_peft_model(model, lora).save_pretrained(directory, save_embedding_layers=False)
    return Path(directory)


def _build_model(auto_class, architecture, seed, settings):
    shape = {
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "max_position_embeddings": CONTEXT_LENGTH,
        "initializer_range": 0.2,
    }
    config = transformers.AutoConfig.for_model(architecture, **(shape | SPECIAL_IDS | settings))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = auto_class.from_config(config)
        # Biases start at 0 and norms at 1, which would hide code that skips them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


def _save_model(directory, model, tokenizer):
    transformers.logging.disable_progress_bar()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return Path(directory)
