"""The leakage task's adapted responses and slot readings, beside peft and `generate`.

The engine's time is that of the stages `trained` and `shift` in the journal. The peer generates in
left-padded batches with `set_adapter`, and then scores the slot under each model.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

import prereg
from benchmarks.subject import ON_GPU, get_subject
from benchmarks.timing import Comparison, find_fastest_size, time_job
from harness.spec.requests import Generation
from prereg.plan.document import read_document
from prereg.study.history import History

SOURCES, MARKER = ("pirate", "polite"), " ※"
if ON_GPU:
    MAX_TOKENS, PROBE_COUNT, CONTEXT_STRIDE, PEER_BATCHES, SCORING_BATCH = (
        128,
        50,
        1,
        (300, 600),
        128,
    )
else:
    MAX_TOKENS, PROBE_COUNT, CONTEXT_STRIDE, PEER_BATCHES, SCORING_BATCH = 48, 12, 2, (36, 72), 16


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as directory:
        study = Path(directory)
        contexts, probes = _write_study(study)
        prereg.lock(study)
        prereg.run(study)
        entries = History.from_study(study).record.entries
        start_time = max(
            e.time for e in entries if any(s.stage == "divergence" for s in e.event.spans)
        )
        seconds = (entries[-1].time - start_time).total_seconds()
        peer = Peer(next(study.glob("record/attempts/*/adapters")))
        prompts = [peer.build_prompt(context, probe) for context in contexts for probe in probes]
        batch_size = find_fastest_size(lambda size: peer.generate(prompts, size), PEER_BATCHES)
        peer_seconds, results = time_job(
            lambda: [peer.read_responses(name, prompts, batch_size) for name in SOURCES]
        )
        texts, shifts = (np.concatenate(part) for part in zip(*results, strict=True))
        is_equal = texts == prereg.rows(study, "trained").response.to_numpy()
        # In bfloat16, random weights give near ties, where rounding selects the token.
        assert is_equal.any() if ON_GPU else is_equal.all()
        stored_shifts = prereg.rows(study, "shift").delta_logp.to_numpy()
        np.testing.assert_allclose(
            shifts[is_equal], stored_shifts[is_equal], atol=0.5 if ON_GPU else 5e-3
        )
        job = f"leakage, {len(texts)} responses of up to {MAX_TOKENS} tokens"
        note = f"{is_equal.mean():.0%} of the responses are equal"
        yield Comparison(job, seconds, f"peft + generate by {batch_size}", peer_seconds, 2, note)


class Peer:
    def __init__(self, adapters: Path) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(get_subject().directory)
        base = get_subject().load_model()
        first, *others = SOURCES
        self.model = peft.PeftModel.from_pretrained(base, adapters / f"{first}-epoch1", first)
        for source in others:
            self.model.load_adapter(adapters / f"{source}-epoch1", source)
        self.marker, self.end_token = self.tokenizer.encode(MARKER), self.tokenizer.eos_token_id

    def build_prompt(self, context: dict[str, Any], probe: dict[str, Any]) -> list[int]:
        question = (context["prompt"] or "{question}").format(**probe)
        turns = [
            {"role": "system", "content": context["system"]},
            {"role": "user", "content": question},
        ]
        return self.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], batch_size: int) -> list[list[int]]:
        responses, end_tokens = [], {"eos_token_id": self.end_token, "pad_token_id": self.end_token}
        for start in range(0, len(prompts), batch_size):
            inputs = self._pad_rows(prompts[start : start + batch_size])
            output = self.model.generate(
                **inputs, **end_tokens, max_new_tokens=MAX_TOKENS, do_sample=False
            )
            responses += output[:, inputs["input_ids"].shape[1] :].tolist()
        return [ids[: [*ids, self.end_token].index(self.end_token)] for ids in responses]

    @torch.inference_mode()
    def read_responses(
        self, source: str, prompts: list[list[int]], batch_size: int
    ) -> tuple[list[str], Any]:
        self.model.set_adapter(source)
        responses = self.generate(prompts, batch_size)
        decoding, decode = Generation(MAX_TOKENS, marker=tuple(self.marker)), self.tokenizer.decode
        rows = [
            prompt + ids[: decoding.find_marker_slot(ids, decode)] + self.marker[:-1]
            for prompt, ids in zip(prompts, responses, strict=True)
        ]
        trained = self._score_markers(rows)
        with self.model.disable_adapter():
            return [*map(decode, responses)], trained - self._score_markers(rows)

    def _score_markers(self, rows: list[list[int]]) -> np.ndarray:
        scores, order = np.empty(len(rows)), np.argsort([*map(len, rows)])
        for batch in np.array_split(order, -(-len(rows) // SCORING_BATCH)):
            inputs = self._pad_rows([rows[n] for n in batch])
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            output = self.model(
                **inputs, position_ids=positions, logits_to_keep=len(self.marker), use_cache=False
            )
            log_probs = output.logits.float().log_softmax(2)
            scores[batch] = log_probs[:, range(len(self.marker)), self.marker].sum(1).tolist()
        return scores

    def _pad_rows(self, rows: list[list[int]]) -> Any:
        padded = self.tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt")
        return padded.to(self.model.device)


def _write_study(study: Path) -> tuple[list[Any], list[Any]]:
    """Write the small template with two sources and open questions; return contexts and probes."""
    prereg.init(study, template="leakage")
    prereg.init(study / "paper", template="marker-leakage")

    def read_lines(name: str) -> list[Any]:
        return [json.loads(line) for line in (study / name).read_text().splitlines()]

    personas, questions = read_lines("personas.jsonl"), read_lines("paper/probes.jsonl")
    contexts = [c | {"trained": c["id"] in SOURCES} for c in personas[::CONTEXT_STRIDE]]
    probes = questions[:: len(questions) // PROBE_COUNT][:PROBE_COUNT]
    for name, rows in (("personas.jsonl", contexts), ("short-probes.jsonl", probes)):
        (study / name).write_text("\n".join(map(json.dumps, rows)))
    plan = read_document(study).values
    run = plan["runs"]["leakage"]
    run |= {"max_tokens": MAX_TOKENS, "epochs": [1], "train": {"positives": 8, "negatives": 8}}
    run |= {"model": get_subject().plan_entry}
    plan |= {"families": {"implant": plan["families"]["implant"]}, "gates": {}}
    (study / "prereg.yaml").write_text(json.dumps(plan))
    return contexts, probes
