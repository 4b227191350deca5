"""The server's options and limits, and the one home of their defaults."""

from dataclasses import dataclass, field, fields

from samebits.errors import RequestError, check_integer

MAX_BEAMS = 32
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024  # the characters of all stop strings together
MAX_TOKEN_RULES = 1024  # entries of logit_bias, and of stop_token_ids
MAX_MESSAGES = 4096  # also the parts of one message
MAX_FULL_BODIES = 32  # the bodies of all open requests may take as much memory as this many of the largest


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_bytes: int = 8 << 20
    max_prompts: int = 256
    max_n: int = 128
    max_logprobs: int = 20
    max_prompt_size: int = 1 << 21  # of all prompts of a request: characters, and tokens x n x (1 + prompt logprobs)
    max_queue: int = 2048  # choices that have been accepted and not yet delivered
    client_timeout: int = 60  # seconds to send a body, or to take more of a stream

    def __post_init__(self) -> None:
        for limit in fields(self):
            check_integer(flag(limit.name), getattr(self, limit.name), 1)
        check_integer("--client-timeout", self.client_timeout, 1, 86400)

    def check(self, name: str, what: str, amount: int) -> None:
        if amount > (limit := getattr(self, name)):
            raise RequestError(f"{what} is {amount:,}, and this server's limit is {limit:,} ({flag(name)})")


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_no_key: bool = False  # serve other machines although there is no key
    log_prompts: bool = False
    prefill_tokens: int | None = None  # prompt tokens in a step while a stream is open; None leaves it to the device
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        check_integer("--port", self.port, 0, 65535)
        if self.prefill_tokens is not None:
            check_integer("--prefill-tokens", self.prefill_tokens, 1)
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise RequestError("the API key must be printable ASCII, without spaces, and not empty")

    @property
    def local_only(self) -> bool:
        return self.api_key is None and not self.allow_no_key


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
