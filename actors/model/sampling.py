"""From a model's last rows to tokens and log-probs, or to embeddings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kvtier.actors.model.batch import Chunk, Outcome, Sampling, Scored

_GREEDY_BELOW = 1e-5  # a smaller temperature only overflows
_NO_DRAW = Chunk((), 0, ())
_NOT_FINITE = -1  # in place of a token


def outcomes(chunks: Sequence[Chunk], blocks: Iterable[Tensor]) -> list[Outcome]:
    """`blocks` hold, a few rows at a time, the logits of each chunk's targets and then of its draw."""
    if not [chunk for chunk in chunks if chunk.logprobs or chunk.targets or not chunk.sample]:
        tokens: list[int] = []
        for logits in blocks:
            tokens += _choose(logits, chunks[len(tokens) : len(tokens) + len(logits)])
        return [Outcome(is_finite=False) if token == _NOT_FINITE else Outcome(token) for token in tokens]
    rows: list[tuple[int, int | None]] = []  # each one's chunk, and its target unless it is a draw
    for index, chunk in enumerate(chunks):
        rows += [(index, target) for target in [*chunk.targets, *[None] * bool(chunk.sample)]]
    inputs: list[list[Scored]] = [[] for _ in chunks]
    drawn: list[tuple[int | None, Scored | None]] = [(None, None)] * len(chunks)
    failed: set[int] = set()
    for logits in blocks:
        block, rows = rows[: len(logits)], rows[len(logits) :]
        tokens = _choose(logits, [chunks[index] if target is None else _NO_DRAW for index, target in block])
        failed |= {index for (index, _), token in zip(block, tokens, strict=True) if token == _NOT_FINITE}
        asked = {
            row: (chunks[index], tokens[row] if target is None else target)
            for row, (index, target) in enumerate(block)
            if (chunks[index].logprobs or target is not None) and index not in failed
        }
        scores = (
            dict(zip(asked, _score(logits[list(asked)], list(asked.values())), strict=True)) if asked else {}
        )
        for row, (index, target) in enumerate(block):
            if target is None:
                drawn[index] = tokens[row], scores.get(row)
            elif index not in failed:
                inputs[index].append(scores[row])
    return [
        Outcome(is_finite=False) if index in failed else Outcome(*draw, scored or ())
        for index, (draw, scored) in enumerate(zip(drawn, inputs, strict=True))
    ]


def embeddings(chunks: Sequence[Chunk], blocks: Iterable[Tensor]) -> list[Outcome]:
    """`blocks` hold the last hidden state of each chunk that ends its prompt."""
    rows = iter([row for block in blocks for row in torch.nn.functional.normalize(block).cpu().numpy()])
    return [_embedded(next(rows)) if chunk.sample else Outcome() for chunk in chunks]


def _embedded(row: NDArray[np.float32]) -> Outcome:
    return Outcome(embedding=row.tobytes()) if np.isfinite(row).all() else Outcome(is_finite=False)


def _choose(logits: Tensor, chunks: Sequence[Chunk]) -> list[int]:
    """The token that follows each chunk, or `_NOT_FINITE`. The logits stay as they are."""
    # A row's maximum is NaN if any logit is. Single logits of minus infinity only rule their tokens out.
    is_finite = logits.amax(-1).abs_() < torch.inf
    if steers := [(row, chunk.steer) for row, chunk in enumerate(chunks) if chunk.steer]:
        logits = logits.clone()
        for row, steer in steers:
            steer(logits[row])
    tokens = logits.argmax(-1)
    random = {
        row: (how, chunk.start + len(chunk.tokens))
        for row, chunk in enumerate(chunks)
        if (how := chunk.sample) and how.temperature >= _GREEDY_BELOW and how.top_k != 1
    }
    if random:
        tokens[list(random)] = _draw(logits[list(random)], list(random.values()))
    return tokens.where(is_finite, _NOT_FINITE).tolist()


def _draw(logits: Tensor, draws: list[tuple[Sampling, int]]) -> Tensor:
    """Adds Gumbel noise that is seeded by the position, and takes the largest.

    Batches differ in the last bits of their logits. That flips this draw only at a near tie, whereas
    it would move every boundary of a cumulative distribution.
    """
    vocabulary, device = logits.shape[1], logits.device
    noise, generator = torch.empty_like(logits), torch.Generator(device)
    for row, (how, position) in zip(noise, draws, strict=True):
        row.uniform_(
            generator=generator.manual_seed(xxhash.xxh3_64_intdigest(b"%d %d" % (how.seed, position)))
        )
    noise.clamp_(min=1e-30).log_().neg_().log_().neg_()
    top_ks = [how.top_k if 0 < how.top_k < vocabulary else vocabulary for how, _ in draws]
    # A sum of probabilities can round to 1 before the last token, so "no limit" is 2.
    settings = [(min(how.temperature, 1e30), how.top_p if how.top_p < 1 else 2.0) for how, _ in draws]
    temperature, top_p = torch.tensor(settings, dtype=torch.float32, device=device).split(1, dim=1)
    logits = logits / temperature
    if any(how.min_p for how, _ in draws):  # in the noise, so that top-p still counts these tokens
        floors = logits.new_tensor([how.min_p for how, _ in draws]).log_()[:, None]
        noise.masked_fill_(logits < logits.amax(-1, keepdim=True) + floors, -torch.inf)
    if min(top_ks) == vocabulary and all(how.top_p >= 1 for how, _ in draws):
        return logits.add_(noise).argmax(-1)
    logits, tokens = logits.sort(descending=True, stable=True)
    places = torch.arange(vocabulary, device=device)
    logits.masked_fill_(places >= torch.tensor(top_ks, device=device)[:, None], -torch.inf)
    logits[:, 1:].masked_fill_(logits.softmax(-1).cumsum(-1)[:, :-1] >= top_p, -torch.inf)
    return tokens.gather(1, logits.add_(noise.gather(1, tokens)).argmax(-1, keepdim=True))[:, 0]


def _score(logits: Tensor, rows: list[tuple[Chunk, int]]) -> list[Scored]:
    logprobs = logits.log_softmax(-1)
    width = max(len(chunk.logprob_ids) for chunk, _ in rows)
    ids = [[token, *chunk.logprob_ids] + [0] * (width - len(chunk.logprob_ids)) for chunk, token in rows]
    named = logprobs.gather(1, torch.tensor(ids, device=logits.device)).tolist()
    most = min(max(chunk.top_logprobs for chunk, _ in rows), logits.shape[1])
    top_values, top_ids = (part.tolist() for part in logprobs.topk(most))
    return [
        Scored(
            token,
            named[row][0],
            list(zip(top_values[row], top_ids[row][: chunk.top_logprobs], strict=False)),
            list(zip(named[row][1:], chunk.logprob_ids, strict=False)),
        )
        for row, (chunk, token) in enumerate(rows)
    ]
