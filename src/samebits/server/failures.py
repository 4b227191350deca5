"""Errors in OpenAI's shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import Response

from samebits.server.shapes import ErrorReply, json_response

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> ErrorReply:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return json_response(self.body, self.status, headers or _HEADERS.get(self.status))


def invalid_body(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    """One line from pydantic's findings. For a field with several forms, the form that fitted furthest speaks."""
    first = problems[0]
    if first["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][-1]}")
    if len(first["loc"]) == 1:
        return ApiError(400, "the body must be a JSON object")
    field = first["loc"][1]
    problem = max((one for one in problems if one["loc"][1] == field), key=lambda one: len(one["loc"]))
    steps = (step for step in problem["loc"][2:] if isinstance(step, int) or (step.isidentifier() and step != "str"))
    place = field + "".join(f"[{step}]" if isinstance(step, int) else f".{step:.40}" for step in steps)
    return ApiError(400, f"{place}: {problem['msg']:.200}", field)
