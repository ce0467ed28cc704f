"""A causal model split into its embedding, its decoder layers and its output head.

The first and the last are the model's own `forward` with the layers replaced by stubs, so the
engine needs no code for any architecture's scaling, position embeddings, final norm or logit cap.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.engine.attention import AttentionCall, activate_attention, replace_attention
from harness.engine.kernels import replace_forwards
from harness.models import loading


class LayerArguments(NamedTuple):
    """What the model passes to one decoder layer, after the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class UnsupportedModelError(Exception):
    """The model's layers cannot be run on a tree."""


class _LastLayerReachedError(Exception):
    """Ends a forward pass once every layer's arguments are recorded."""


class StagedModel:
    """The stages of `model`, which may be called within `enable_tree_mode`.

    windows:         the sliding windows that its layers pass to attention
    token_bytes:     the size of one token's keys and values in all layers
    max_start_layer: the last layer at which a node can start, given only its hidden state

    Raises:
        UnsupportedModelError: unless each layer calls the attention interface exactly once.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device, self.dtype = model.device, model.dtype
        self.layers = list(loading.get_decoder_layers(model))
        configs = (
            module.config for module in model.modules() if isinstance(module, PreTrainedModel)
        )
        self._configs = list({id(config): config for config in configs}.values())
        self._placeholder = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with torch.inference_mode(), self.enable_tree_mode():
            self._inspect_layers()

    @contextmanager
    def enable_tree_mode(self) -> Iterator[None]:
        """Route attention through `activate_attention`, and keep the residual stream in float32."""
        with ExitStack() as stack:
            stack.enter_context(replace_attention(self._configs))
            if self.dtype != torch.float32:
                # A layer adds its children's outputs to its input, and the sum keeps float32.
                for child in (child for layer in self.layers for child in layer.children()):
                    hook = child.register_forward_pre_hook(self._cast_inputs, with_kwargs=True)
                    stack.enter_context(hook)
            yield

    def embed_tokens(
        self, tokens: Tensor, positions: Tensor
    ) -> tuple[Tensor, list[LayerArguments]]:
        """Return the first layer's input for `tokens`, and each layer's other arguments."""
        embeddings: list[Tensor] = []
        arguments: list[LayerArguments] = []

        def record_call(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            embeddings.append(hidden_states)
            arguments.append(LayerArguments(args, kwargs))
            if len(arguments) == len(self.layers):
                raise _LastLayerReachedError
            return hidden_states

        stubs = dict.fromkeys(self.layers, record_call)
        with replace_forwards(stubs), suppress(_LastLayerReachedError):
            self.run_model(tokens[None], positions[None])
        return embeddings[0][0], arguments

    def run_layer(self, index: int, states: Tensor, arguments: list[LayerArguments]) -> Tensor:
        """Return the output of layer `index` for `states`, rows x width."""
        args, kwargs = arguments[index]
        output: Tensor = self.layers[index](states[None], *args, **kwargs)
        return output[0]

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the logits for `states`, the rows x width output of the last layer."""
        hidden_states = states.to(self.dtype)[None]
        with replace_forwards(dict.fromkeys(self.layers, lambda *args, **kwargs: hidden_states)):
            return self.run_model(self._placeholder, self._placeholder)

    def run_model(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the logits of the model's own `forward` for one row of `tokens`."""
        logits: Tensor = self.model(
            input_ids=tokens, position_ids=positions, use_cache=False
        ).logits
        return logits.flatten(0, 1)

    def _cast_inputs(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if args and isinstance(args[0], Tensor):
            return (args[0].to(self.dtype), *args[1:]), kwargs
        if "hidden_states" in kwargs:
            return args, kwargs | {"hidden_states": kwargs["hidden_states"].to(self.dtype)}
        return args, kwargs

    def _inspect_layers(self) -> None:
        """Run one token through the layers, and record what they pass to attention."""
        calls: list[AttentionCall] = []

        def record_attention(call: AttentionCall) -> Tensor:
            calls.append(call)
            return call.value.new_zeros(*call.query.shape[:2], call.value.shape[2])

        states, arguments = self.embed_tokens(self._placeholder[0], self._placeholder[0])
        self.max_start_layer = len(self.layers)
        for index, (args, kwargs) in enumerate(arguments):
            with activate_attention(record_attention):
                self.run_layer(index, states.float(), arguments)
            if [call.layer for call in calls] != list(range(index + 1)):
                raise UnsupportedModelError(
                    f"layer {index} does not call transformers' attention interface exactly once"
                )
            # A layer that fills a shared mapping passes more than hidden states to later layers.
            if any(isinstance(arg, MutableMapping) and arg for arg in (*args, *kwargs.values())):
                self.max_start_layer = min(self.max_start_layer, index)
        self.windows = {call.window for call in calls}
        self.token_bytes = sum(call.key.nbytes + call.value.nbytes for call in calls)
