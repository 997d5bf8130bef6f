"""Turns a model's logits into tokens and log-probs, or its last hidden states into embeddings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvtier.actors.model.batch import Chunk, Outcome, Sampling, Scored

_GREEDY_BELOW = 1e-5  # a smaller temperature only overflows
_NO_SAMPLE = Chunk((), 0, ())  # stands for a row that is only scored
_NOT_FINITE = -1  # in place of a token


def outcomes(chunks: Sequence[Chunk], blocks: Iterable[Tensor]) -> list[Outcome]:
    """Sample and score. `blocks` hold, a few rows at a time, each chunk's logits: its targets' come first."""
    if not [chunk for chunk in chunks if chunk.logprobs or chunk.targets or not chunk.sample]:
        tokens: list[int] = []  # This is the decode fast path: every row is sampled, and none is scored.
        for logits in blocks:
            tokens += _choose(logits, chunks[len(tokens) : len(tokens) + len(logits)])
        return [Outcome(is_finite=False) if token == _NOT_FINITE else Outcome(token) for token in tokens]
    # For each row of the logits: its chunk's index, and its target, or None if a token is sampled from it.
    rows: list[tuple[int, int | None]] = []
    for index, chunk in enumerate(chunks):
        rows += [(index, target) for target in [*chunk.targets, None][: chunk.wanted_rows]]
    made, failed = [Outcome() for _ in chunks], set[int]()
    inputs: list[list[Scored]] = [[] for _ in chunks]
    for logits in blocks:
        block, rows = rows[: len(logits)], rows[len(logits) :]
        tokens = _choose(logits, [chunks[index] if target is None else _NO_SAMPLE for index, target in block])
        failed |= {index for (index, _), token in zip(block, tokens, strict=True) if token == _NOT_FINITE}
        asked = {
            row: (chunks[index], tokens[row] if target is None else target)
            for row, (index, target) in enumerate(block)
            if (chunks[index].logprobs or target is not None) and index not in failed
        }
        scores = _score(logits, asked) if asked else {}
        for row, (index, target) in enumerate(block):
            if target is None:
                made[index].token, made[index].scored = tokens[row], scores.get(row)
            elif index not in failed:
                made[index].inputs = inputs[index]
                inputs[index].append(scores[row])
    return [Outcome(is_finite=False) if index in failed else outcome for index, outcome in enumerate(made)]


def embeddings(chunks: Sequence[Chunk], blocks: Iterable[Tensor]) -> list[Outcome]:
    """Normalise the rows of `blocks`, which are the last hidden states of the chunks that end a prompt."""
    rows = [row for block in blocks for row in torch.nn.functional.normalize(block).cpu().numpy()]
    failed = Outcome(is_finite=False)
    made = (Outcome(embedding=row.tobytes()) if np.isfinite(row).all() else failed for row in rows)
    return [next(made) if chunk.sample else Outcome() for chunk in chunks]


def _choose(logits: Tensor, chunks: Sequence[Chunk]) -> list[int]:
    """Return the token that follows each chunk, or `_NOT_FINITE`. The logits stay as they are."""
    # A row's maximum is NaN if any logit is. Single logits of minus infinity only rule their tokens out.
    is_finite = logits.amax(-1).abs_() < torch.inf
    processors = [(row, each.logits_processor) for row, each in enumerate(chunks) if each.logits_processor]
    if processors:
        logits = logits.clone()
        for row, process in processors:
            process(logits[row])
    tokens = logits.argmax(-1)
    random = {
        row: (how, chunk.start + len(chunk.tokens))
        for row, chunk in enumerate(chunks)
        if (how := chunk.sample) and how.temperature >= _GREEDY_BELOW and how.top_k != 1
    }
    if random:
        tokens[list(random)] = _sample(logits[list(random)], list(random.values()))
    return tokens.where(is_finite, _NOT_FINITE).tolist()


def _sample(logits: Tensor, rows: list[tuple[Sampling, int]]) -> Tensor:
    """Sample by adding Gumbel noise that is seeded by the position, and taking the largest.

    Batches differ in the last bits of their logits. That changes this sample only at a near tie, whereas
    it would move every boundary of a cumulative distribution.
    """
    vocabulary, device = logits.shape[1], logits.device
    noise, generator = torch.empty_like(logits), torch.Generator(device)
    for row, (how, position) in zip(noise, rows, strict=True):
        generator.manual_seed(xxhash.xxh3_64_intdigest(b"%d %d" % (how.seed, position)))
        row.uniform_(generator=generator)
    noise.clamp_(min=1e-30).log_().neg_().log_().neg_()
    top_ks = [how.top_k if 0 < how.top_k < vocabulary else vocabulary for how, _ in rows]
    # A sum of probabilities can round to 1 before the last token, so "no limit" is 2.
    settings = [(min(how.temperature, 1e30), how.top_p if how.top_p < 1 else 2.0) for how, _ in rows]
    temperature, top_p = torch.tensor(settings, dtype=torch.float32, device=device).split(1, dim=1)
    logits = logits / temperature
    if any(how.min_p for how, _ in rows):  # in the noise, so that top-p still counts these tokens
        floors = logits.new_tensor([how.min_p for how, _ in rows]).log_()[:, None]
        noise.masked_fill_(logits < logits.amax(-1, keepdim=True) + floors, -torch.inf)
    if min(top_ks) == vocabulary and all(how.top_p >= 1 for how, _ in rows):
        return logits.add_(noise).argmax(-1)
    logits, tokens = logits.sort(descending=True, stable=True)
    places = torch.arange(vocabulary, device=device)
    logits.masked_fill_(places >= torch.tensor(top_ks, device=device)[:, None], -torch.inf)
    logits[:, 1:].masked_fill_(logits.softmax(-1).cumsum(-1)[:, :-1] >= top_p, -torch.inf)
    return tokens.gather(1, logits.add_(noise.gather(1, tokens)).argmax(-1, keepdim=True))[:, 0]


def _score(logits: Tensor, asked: dict[int, tuple[Chunk, int]]) -> dict[int, Scored]:
    """Return the log-probs of some rows. `asked` has each one's chunk, and the token to score."""
    logprobs, rows = logits[list(asked)].log_softmax(-1), asked.values()
    width = max(len(chunk.logprob_ids) for chunk, _ in rows)
    ids = [[token, *chunk.logprob_ids] + [0] * (width - len(chunk.logprob_ids)) for chunk, token in rows]
    named = logprobs.gather(1, torch.tensor(ids, device=logits.device)).tolist()
    most = min(max(chunk.top_logprobs for chunk, _ in rows), logits.shape[1])
    top_values, top_ids = (part.tolist() for part in logprobs.topk(most))
    scores = {}
    for at, (row, (chunk, token)) in enumerate(asked.items()):
        top = list(zip(top_values[at], top_ids[at][: chunk.top_logprobs], strict=False))
        chosen = list(zip(named[at][1:], chunk.logprob_ids, strict=False))
        scores[row] = Scored(token, named[at][0], top, chosen)
    return scores
