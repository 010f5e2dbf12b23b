"""Random calls with shared prefixes, and the unmerged computation that trees must equal."""

import random

import torch


def random_pairs(seed, count=8, longest_piece=9, vocabulary=128):
    """Pairs that extend, fork from, repeat or ignore earlier ones, at any point of their prompts and completions."""
    rng = random.Random(seed)

    def piece(least):
        return [rng.randrange(vocabulary) for _ in range(rng.randint(least, longest_piece))]

    pairs = [(piece(1), piece(1))]
    while len(pairs) < count:
        prompt, completion = rng.choice(pairs)
        whole = prompt + completion
        choices = [
            (whole + piece(0), piece(1)),
            (whole[: rng.randint(1, len(whole))] + piece(0), piece(1)),
            (prompt, completion[: rng.randint(0, len(completion))] + piece(1)),
            (prompt, completion),
            (piece(1), piece(1)),
        ]
        pairs += rng.choices(choices, weights=[3, 3, 3, 1, 1])
    return pairs


def plain_logits(model, prompt, completion):
    ids = torch.tensor([[*prompt, *completion]], device=next(model.parameters()).device)
    return model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float()


def plain_logprobs(model, pairs):
    """One ordinary forward for each pair."""
    return [plain_logits(model, *pair).log_softmax(-1)[range(len(pair[1])), pair[1]] for pair in pairs]


def gradients(model, logprobs):
    """By name, for a loss that weighs each token of each pair differently."""
    model.zero_grad()
    flat = torch.cat(logprobs)
    (flat * torch.randn(len(flat), generator=torch.Generator().manual_seed(0)).to(flat.device)).sum().backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(found, expected, tolerance=1e-4):
    """Relative to each parameter's own gradient, so that an error in a small one (an attention sink) cannot hide."""
    assert found.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    assert largest > 0
    for name, gradient in expected.items():
        # Some gradients are zero but for rounding: that of a key's bias, for one.
        assert (found[name] - gradient).norm() <= tolerance * max(gradient.norm(), 1e-3 * largest), name


def assert_exact(model, pairs, logprobs):
    """`logprobs` have the values and gradients of one forward for each pair."""
    found = gradients(model, logprobs)
    expected = plain_logprobs(model, pairs)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    assert_same_gradients(found, gradients(model, expected))
