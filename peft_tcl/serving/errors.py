"""A request that gets no answer."""

from __future__ import annotations


class Refusal(Exception):
    """`body` is the error as OpenAI's API gives it."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status = status
        self.code = code
        self.param = param
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
