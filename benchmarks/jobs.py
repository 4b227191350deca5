"""The jobs that every engine is timed on."""

from typing import NamedTuple

import numpy as np

MODELS = {"MoE": "ibm-granite/granite-3.1-1b-a400m-instruct", "dense": "HuggingFaceTB/SmolLM2-135M-Instruct"}


class Timing(NamedTuple):
    first_token: float | None  # seconds, where the engine can tell
    total: float


class Job(NamedTuple):
    requests: int
    prompt: int
    new: int
    ragged: bool = False  # prompts are from 1 to 2 * `prompt` tokens

    @property
    def unit(self):
        return "s" if self.requests > 1 else "tokens/s"

    def lengths(self):
        if not self.ragged:
            return [self.prompt] * self.requests
        return np.random.default_rng(0).integers(1, 2 * self.prompt, self.requests).tolist()

    def prompts(self, vocab_size):
        """Fresh random ids, so that no cache helps."""
        return [np.random.default_rng().integers(10, vocab_size, length).tolist() for length in self.lengths()]

    def seconds(self, timing):
        """The part that counts: decoding for a lone request that decodes, otherwise everything."""
        return timing.total - timing.first_token if self.requests == 1 and self.new > 1 else timing.total

    def figure(self, seconds):
        if self.requests > 1:
            return seconds
        return (self.new - 1 if self.new > 1 else self.prompt) / seconds


JOBS = {
    "batch": Job(32, 128, 64),
    "single": Job(1, 128, 64),
    "long": Job(1, 2048, 1),
    # Shapes that nothing was tuned for.
    "three": Job(3, 77, 41),
    "ragged": Job(11, 150, 23, ragged=True),
    "many": Job(200, 13, 9, ragged=True),
    "deep": Job(1, 8000, 64),
}
WARM_UP = Job(2, 16, 4)
