"""From logits to a token. The logprob returned is that of the distribution sampled from, in vLLM's order of steps."""

import torch
from torch import Tensor

from forgeway.errors import ForgewayError

from .request import Completion, Request, Score

_GREEDY_BELOW = 1e-5
_MASKED = -9999.0  # JSON has no infinity; this is what vLLM writes


def sample(request: Request, logits: Tensor) -> Score:
    asked = request.asked
    logits = _steer(request, logits)
    if asked.temperature < _GREEDY_BELOW:
        logprobs = logits.log_softmax(-1)
        token = int(logprobs.argmax())
    else:
        logprobs = _truncate(asked, logits / asked.temperature).log_softmax(-1)
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        draw = request.rng.random() * float(cumulative[-1])
        token = min(int(torch.searchsorted(cumulative, draw, right=True)), len(logits) - 1)
    if not logprobs[token].isfinite():
        raise ForgewayError("the model's logits are not finite numbers; check its weights and the adapter")
    if request.grammar:
        request.grammar.take(token)
    return Score(token, float(logprobs[token]), None, _top(logprobs, asked.logprobs or 0))


def score_prompt(request: Request, logits: Tensor, start: int) -> None:
    """Record the raw logprobs of prompt tokens. Row i of `logits` predicts the token after position `start + i`."""
    for position in range(len(request.prompt_scores), min(start + len(logits), request.prompt_length - 1)):
        logprobs = logits[position - start].log_softmax(-1)
        token = request.tokens[position + 1]
        rank = int((logprobs >= logprobs[token]).sum())
        top = _top(logprobs, request.asked.prompt_logprobs or 0)
        request.prompt_scores.append(Score(token, max(float(logprobs[token]), _MASKED), rank, top))


def _steer(request: Request, logits: Tensor) -> Tensor:
    asked = request.asked
    logits = logits.clone()  # siblings that have sampled the same tokens share one row
    if request.grammar:
        logits.masked_fill_(request.grammar.forbidden().to(logits.device), -torch.inf)
    if asked.allowed_token_ids:
        allowed = logits[asked.allowed_token_ids]
        logits.fill_(-torch.inf)[asked.allowed_token_ids] = allowed
    if asked.logit_bias:
        logits[list(asked.logit_bias)] += logits.new_tensor(list(asked.logit_bias.values())).clamp(-100, 100)
    if asked.repetition_penalty != 1:
        seen = list(set(request.tokens))
        before = logits[seen]
        logits[seen] = torch.where(before > 0, before / asked.repetition_penalty, before * asked.repetition_penalty)
    if asked.presence_penalty or asked.frequency_penalty:
        reply = torch.tensor(request.tokens[request.prompt_length :], dtype=torch.long, device=logits.device)
        counts = reply.bincount(minlength=len(logits))
        logits -= asked.frequency_penalty * counts + asked.presence_penalty * (counts > 0)
    return logits


def _truncate(asked: Completion, logits: Tensor) -> Tensor:
    if asked.min_p:
        logits = logits.masked_fill((logits - logits.max()).exp() < asked.min_p, -torch.inf)
    if 0 < asked.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(asked.top_k).values[-1], -torch.inf)
    if asked.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        logits = logits.index_fill(0, order[probabilities.cumsum(-1) - probabilities >= asked.top_p], -torch.inf)
    return logits


def _top(logprobs: Tensor, count: int) -> dict[int, float]:
    if not count:
        return {}
    values, tokens = logprobs.topk(min(count, len(logprobs)))
    return dict(zip(tokens.tolist(), values.clamp(min=_MASKED).tolist(), strict=True))
