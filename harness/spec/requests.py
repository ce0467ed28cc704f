"""Requests to a model and the readings that answer them, as plain data with no torch."""

import hashlib
import json
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError

type Ids = tuple[int, ...]
type Vectors = NDArray[np.float32]
type Decode = Callable[[Sequence[int]], str]
type Stop = Literal["token", "text", "length"]
type Operation = Literal["add", "project", "replace"]
type Positions = Literal["last", "prompt", "generated", "all"] | Ids

TOKEN_COLUMNS = ("token", "logit", "top_token", "top_logit", "runner_up_logit", "log_z")
OPERATIONS: tuple[Operation, ...] = ("add", "project", "replace")
NAMED_POSITIONS = ("last", "prompt", "generated", "all")


@dataclass(frozen=True, slots=True, eq=False)
class Edit:
    """An intervention on the residual stream: the output `h` of each decoder layer in `layers`.

    layers:    distinct layer indices, counted from 0
    vectors:   layers x width; `v` is the layer's row. With prompt indices as `positions`, it may
               be layers x positions x width, which gives each position its own `v`.
    scale:     the strength. With 0, every operation leaves `h` unchanged.
    operation: "add" gives `h + scale * v`.
               "project" gives `h - scale * (h . u) * u`, with `u = v / |v|` (0 if `v` is 0).
               "replace" gives `(1 - scale) * h + scale * v`, which is `v` at scale 1.
    positions: "last" is the last prompt token, and "prompt" is every prompt token.
               "generated" is every token after the prompt, whether generated, scored or part of
               a marker. It cannot affect the first such token, which the prompt predicts.
               "all" is "prompt" and "generated".
               A tuple holds distinct prompt indices; a negative one counts from the prompt's end.

    Raises:
        InputError: if a field is invalid, or the shape of `vectors` does not match the others.
    """

    layers: Ids
    vectors: Vectors
    scale: float = 1.0
    operation: Operation = "add"
    positions: Positions = "last"

    def __post_init__(self) -> None:
        if self.operation not in OPERATIONS:
            raise InputError(f"`operation` must be one of {OPERATIONS}, got {self.operation!r}.")
        if not isinstance(self.scale, float | Real):
            raise InputError(f"An edit's `scale` must be a number, got {self.scale!r:.40}.")
        _convert_integer_fields(self, "layers")
        object.__setattr__(self, "vectors", np.asarray(self.vectors, np.float32))
        if len(set(self.layers)) < len(self.layers):
            raise InputError(f"An edit's `layers` must be distinct, got {self.layers}.")
        if not _is_named(self.positions):
            object.__setattr__(self, "positions", _parse_indices(self.positions, "positions"))
        shapes: list[Ids] = [(len(self.layers),)]
        if isinstance(self.positions, tuple):
            shapes.append((len(self.layers), len(self.positions)))
        if self.layers and self.vectors.shape[:-1] not in shapes:
            expected = " or ".join(f"({', '.join(map(str, shape))}, width)" for shape in shapes)
            raise InputError(f"`vectors` must have the shape {expected}, got {self.vectors.shape}.")

    def compute_key(self) -> Hashable:
        """Return a key that two edits share exactly when they differ in `scale` at most."""
        return _get_edit_settings(self), self.vectors.shape, self.vectors.tobytes()


_get_edit_settings = operator.attrgetter(
    *(member.name for member in fields(Edit) if member.name not in ("vectors", "scale"))
)


@dataclass(frozen=True, slots=True)
class Generation:
    """Decoding settings. Nothing in the model's own generation config applies.

    With a `marker`, the reading also scores those tokens at the response's slot. A single string
    as `stop_texts` is one stop text.

    With `temperature` 0, each token is the one with the highest logit (the lowest id in a tie).
    Otherwise, token number `step` (from 0) is the `t` in the nucleus that maximizes
    `logit[t] / temperature + noise(step, t)`, which is an exact sample (the Gumbel-max method).
    The nucleus holds each token for which the tokens with a strictly higher logit have a total
    probability below `top_p`, under `softmax(logit / temperature)`. With `top_p` 1 it holds all.

    The noise is output number `n = step * 2**32 + t + 1` of SplitMix64, modulo 2**64:

        x = compute_noise_key(prompt) + n * 0x9E3779B97F4A7C15
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
        x = (x ^ x >> 27) * 0x94D049BB133111EB
        x = x ^ x >> 31
        u = min(((x >> 11) + 0.5) / 2**53, 1 - 2**-24)
        noise = -log(-log1p(-u))

    It depends on `seed` and the prompt alone: different prompts get independent samples, and one
    prompt gets the same noise in every batch and under every edit, adapter and model.

    Raises:
        InputError: if a field has the wrong type, or is out of range.
    """

    max_tokens: int
    stop_tokens: Ids = ()
    stop_texts: tuple[str, ...] = ()
    marker: Ids = ()
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.max_tokens, Integral) or self.max_tokens < 1:
            raise InputError(f"`max_tokens` must be an integer, at least 1, got {self.max_tokens}.")
        if not isinstance(self.seed, Integral):
            raise InputError(f"`seed` must be an integer, got {self.seed!r:.40}.")
        object.__setattr__(self, "max_tokens", int(self.max_tokens))
        _convert_integer_fields(self, "stop_tokens", "marker")
        texts = (self.stop_texts,) if isinstance(self.stop_texts, str) else tuple(self.stop_texts)
        if not all(isinstance(text, str) and text for text in texts):
            raise InputError(f"`stop_texts` must be non-empty strings, got {texts!r:.40}.")
        object.__setattr__(self, "stop_texts", texts)
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"`temperature` must be 0 or positive, got {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"`top_p` must be above 0 and at most 1, got {self.top_p}.")

    def compute_noise_key(self, prompt: Ids) -> int:
        """Return the first 8 bytes, little-endian, of the SHA-256 of `[seed,*prompt]` as JSON."""
        text = json.dumps([int(self.seed), *map(int, prompt)], separators=(",", ":"))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")

    def get_stop_reason(self, generated: Sequence[int], decode: Decode) -> Stop | None:
        """Return why decoding ends after `generated`, if it does. The stopping token is kept."""
        if generated[-1] in self.stop_tokens:
            return "token"
        if self.stop_texts and any(map(decode(generated).__contains__, self.stop_texts)):
            return "text"
        return "length" if len(generated) >= self.max_tokens else None

    def strip_stop_token(self, generated: Sequence[int]) -> Sequence[int]:
        """Return `generated` without a final stop token."""
        return generated[:-1] if generated[-1] in self.stop_tokens else generated

    def find_marker_slot(self, generated: Sequence[int], decode: Decode) -> int:
        """Return how many tokens of `generated` precede the first marker, or else the end.

        The marker is matched as text, since a model can spell it with other tokens.
        """
        response, marker = self.strip_stop_token(generated), decode(self.marker).strip()
        if marker not in decode(response):
            return len(response)
        lengths = range(len(response) + 1)
        end = bisect_left(lengths, True, key=lambda n: marker in decode(response[:n]))
        # The marker's own tokens may begin with a space that is a token by itself.
        if tuple(response[:end][-len(self.marker) :]) == self.marker:
            return end - len(self.marker)
        return next(n for n in reversed(range(end)) if marker in decode(response[n:end]))


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """One prompt, and everything to read from it.

    score:        continuations to teacher-force, each directly after the prompt
    edit:         an edit, or several, which apply in order where they share a layer and position
    watch:        tokens whose logits are kept at every position that is read
    capture:      decoder layers whose output is kept, after any edit
    gradient:     (a, b) requests d(logit a - logit b) / d(each captured state), for the logits
                  that follow the prompt
    distribution: keep the log-probability of every token after the prompt
    model:        which of the run's models reads it. An embedding or classifying model
                  takes `prompt` as its whole input, and no other field.
    capture_positions: where `capture` applies, named as in `Edit`. "last" gives arrays of
                  layers x width, and any other value layers x positions x width. "generated"
                  means every token of the generated sequence, its stop token included, or
                  without `generate` every token of the single continuation in `score`.

    Raises:
        InputError: if a field has the wrong type, a position is outside the prompt, or
            `capture_positions` is ambiguous.
    """

    prompt: Ids
    score: tuple[Ids, ...] = ()
    generate: Generation | None = None
    edit: Edit | tuple[Edit, ...] | None = None
    watch: Ids = ()
    capture: Ids = ()
    gradient: tuple[int, int] | None = None
    distribution: bool = False
    adapter: str | None = None
    model: str = "model"
    capture_positions: Positions = "last"

    def __post_init__(self) -> None:
        _convert_integer_fields(self, "prompt", "watch", "capture")
        continuations = (_parse_integers(ids, "Each element of `score`") for ids in self.score)
        object.__setattr__(self, "score", tuple(continuations))
        if self.gradient is not None:
            _convert_integer_fields(self, "gradient")
        if isinstance(self.edit, list):
            object.__setattr__(self, "edit", tuple(self.edit))
        for edit in self.edits:
            if isinstance(edit.positions, tuple):
                resolve_positions(edit.positions, len(self.prompt))
        if not _is_named(self.capture_positions):
            indices = _parse_indices(self.capture_positions, "capture_positions")
            object.__setattr__(self, "capture_positions", indices)
            resolve_positions(indices, len(self.prompt))
        elif self.captures_continuation and (
            self.gradient or not (self.generate or len(self.score) == 1)
        ):
            raise InputError(
                f'`capture_positions` "{self.capture_positions}" needs `generate` or exactly one '
                f"continuation in `score`, and no `gradient`; got {len(self.score)} continuations "
                f"and `gradient` {self.gradient}."
            )

    @property
    def edits(self) -> tuple[Edit, ...]:
        """Return `edit` as a tuple, in the order of application."""
        return (self.edit,) if isinstance(self.edit, Edit) else self.edit or ()

    @property
    def captures_continuation(self) -> bool:
        """Return whether any captured position follows the prompt."""
        return bool(self.capture) and self.capture_positions in ("generated", "all")

    @property
    def max_length(self) -> int:
        """Return the token count of the prompt with its longest possible continuation."""
        lengths = [*map(len, self.score), 0]
        if self.generate:
            lengths.append(self.generate.max_tokens + len(self.generate.marker))
        return len(self.prompt) + max(lengths)


def resolve_positions(
    positions: Positions, prompt_length: int, continuation_length: int = 0
) -> Sequence[int]:
    """Return `positions` as indices into a prompt followed by its continuation.

    Raises:
        InputError: if a prompt index is out of range, or two name the same token.
    """
    if isinstance(positions, str):
        start = {"last": prompt_length - 1, "generated": prompt_length}.get(positions, 0)
        if positions in ("last", "prompt"):
            return range(start, prompt_length)
        return range(start, prompt_length + continuation_length)
    indices = [index + prompt_length if index < 0 else index for index in positions]
    if min(indices) < 0 or max(indices) >= prompt_length or len(set(indices)) < len(indices):
        raise InputError(
            f"Positions must be distinct indices into the prompt, from {-prompt_length} to "
            f"{prompt_length - 1}, got {positions}."
        )
    return indices


def _convert_integer_fields(instance: object, *names: str) -> None:
    """Replace the fields `names` of the frozen `instance` with tuples, which can be hashed."""
    for name in names:
        object.__setattr__(instance, name, _parse_integers(getattr(instance, name), f"`{name}`"))


def _parse_integers(values: Iterable[Any], subject: str) -> Ids:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InputError(f"{subject} must be a sequence of integers, got {values!r:.40}.") from None


def _is_named(positions: object) -> bool:
    return isinstance(positions, str) and positions in NAMED_POSITIONS


def _parse_indices(positions: object, parameter: str) -> Ids:
    indices = list(positions) if isinstance(positions, tuple | list | range | np.ndarray) else []
    if indices and all(isinstance(index, int | np.integer) for index in indices):
        return tuple(map(int, indices))
    raise InputError(
        f"`{parameter}` must be one of {NAMED_POSITIONS} or a non-empty tuple of prompt indices, "
        f"got {positions!r}."
    )


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """One scored or generated sequence.

    `table` has a row for each position: TOKEN_COLUMNS, then the logit of each watched token.
    `token` is the scored, greedy or sampled token. Every other value describes the model's own
    float32 logits, with no temperature, nucleus or noise, so `top_token` can differ from a sampled
    `token`. float32 holds every token id below 2**24 exactly. A generated sequence has a `stop`
    and the `text` of its response.
    """

    table: Vectors
    stop: Stop | None = None
    text: str | None = None

    @property
    def ids(self) -> Ids:
        return tuple(self.table[:, 0].astype(int).tolist())

    @property
    def top_ids(self) -> Ids:
        return tuple(self.table[:, 2].astype(int).tolist())

    @property
    def log_z(self) -> Vectors:
        return self.table[:, 5]

    @property
    def watched(self) -> Vectors:
        return self.table[:, len(TOKEN_COLUMNS) :]

    @property
    def log_probs(self) -> list[float]:
        return [row[1] - row[5] for row in self.table.tolist()]

    @property
    def log_prob(self) -> float:
        return sum(self.log_probs)

    @property
    def mean_log_prob(self) -> float:
        return self.log_prob / len(self.table)


@dataclass(frozen=True, slots=True, eq=False)
class Reading:
    """The answer to one request.

    sequences: each scored continuation, then the generated one, then the marker at its slot
    arrays:    those requested, of "states" and "gradient" (shaped as `capture_positions` says),
               "distribution" (vocabulary), "embedding" (mean-pooled, unit length) and
               "classes" (log-probabilities, in the order of the model's labels)
    """

    sequences: tuple[Tokens, ...] = ()
    arrays: Mapping[str, Vectors] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Example:
    """Input tokens, and the target tokens after them on which the loss is computed."""

    inputs: Ids
    targets: Ids


@dataclass(frozen=True, slots=True)
class Training:
    """One LoRA adapter on every linear layer. `checkpoints` names it after each epoch."""

    checkpoints: tuple[str, ...]
    examples: Sequence[Example]
    rank: int
    alpha: float
    learning_rate: float
    batch: int
    seed: int
