"""What all perplexities share: scoring runs of tokens, and exact totals."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from samebits import numerics
from samebits.errors import SamebitsError
from samebits.request import Request, RequestOutput, SamplingParams

LN2 = numerics.ln(2)
_SCORE_ONLY = SamplingParams(temperature=0, max_tokens=0)
_LARGEST_LOSS = 709  # e to a higher power is no float


def scoring_request(tokens: list[int], targets: int) -> Request:
    """Scores the last `targets` tokens. The very last is never an input."""
    return Request(tokens, _SCORE_ONLY, score_from=len(tokens) - targets)


def scores_of(result: RequestOutput, place: str) -> np.ndarray:
    """A figure that left some tokens out would mislead, so a failure ends the evaluation."""
    if result.error:
        raise SamebitsError(f"{place}: {result.error}")
    return result.prompt_token_logprobs


def exact_sum(arrays: Iterable[np.ndarray]) -> float:
    """Rounded once, so that no order or grouping shows."""
    return math.fsum(itertools.chain.from_iterable(array.tolist() for array in arrays))


def perplexity_of(logprob: float, count: int) -> float | None:
    """None if there is nothing to count, or if it is too large for a float."""
    return numerics.exp(-logprob / count) if count and -logprob / count <= _LARGEST_LOSS else None
