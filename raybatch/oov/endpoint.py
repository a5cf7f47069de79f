"""Replies from an OpenAI-compatible server, by its completions or its chat route."""

import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

import openai

from raybatch.errors import JobError, RunError
from raybatch.oov.target import Target

log = logging.getLogger("raybatch")

MOST_FAILURES_IN_A_ROW = 64  # then the server is taken to be down
FIRST_PAUSE_S = 0.25
_CONNECT_S = 5
_CHARACTERS_A_TOKEN = 16  # generous: where to cut if the server ignores `max_tokens`
_MOST_WARNINGS = 5


class _NoReply(Exception):
    """The server answered, but with nothing that the model wrote."""


class Endpoint:
    def __init__(self, url: str, target: Target) -> None:
        self._url, self._target = _checked(url), target
        self.concurrency = target.concurrency
        self._route = "chat/completions" if target.chat else "completions"
        self._key = _read_key(target.key_variable)
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key=self._key or "none",  # the client insists on one; most local servers do not
            max_retries=target.retries,
            timeout=openai.Timeout(target.timeout, connect=min(_CONNECT_S, target.timeout)),
        )
        self._reached = False
        self._failures_in_a_row = 0
        self._causes: set[str] = set()

    def ask(
        self, prompts: Sequence[str], *, max_tokens: int, temperature: float = 0, samples: int = 1
    ) -> Iterator[tuple[int, str | None]]:
        bodies = [self._body(prompt, max_tokens, temperature) for prompt in prompts]
        if bodies and not self._reached:
            self._check(bodies[0])

        def attempt(index: int) -> tuple[int, str | Exception]:
            try:
                reply = self._request(bodies[index]).removeprefix(prompts[index])
            except (openai.APIError, _NoReply) as error:
                return index, error
            return index, reply.partition("\n")[0][: _CHARACTERS_A_TOKEN * max_tokens]

        # One request a sample, since many servers ignore `n`. This pool's threads are daemons, so
        # Ctrl-C does not wait for the requests under way.
        with ThreadPool(self.concurrency) as pool:
            for index, reply in pool.imap_unordered(attempt, [*range(len(prompts))] * samples):
                if isinstance(reply, str):
                    self._failures_in_a_row = 0
                    yield index, reply
                else:
                    self._note_failure(reply)
                    yield index, None

    def _body(self, prompt: str, max_tokens: int, temperature: float) -> dict[str, Any]:
        target = self._target
        message = {"role": "user", "content": prompt}
        body = {
            "model": target.model,
            **({"messages": [message]} if target.chat else {"prompt": prompt}),
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": 1,
            "stop": ["\n"],
            **target.settings,
        }
        return {name: value for name, value in body.items() if value is not None}

    def _request(self, body: dict[str, Any]) -> str:
        """The client retries 429, 5xx and lost connections. An answer with no reply is ours to."""
        for attempt in range(self._target.retries):
            try:
                return self._reply_in(self._post(self._client, body))
            except _NoReply:
                time.sleep(FIRST_PAUSE_S * 2 ** min(attempt, 5))
        return self._reply_in(self._post(self._client, body))

    def _post(self, client: openai.OpenAI, body: dict[str, Any]) -> Any:
        try:
            return client.post(self._route, body=body, cast_to=object)
        except ValueError as error:
            raise _NoReply("its answer is broken JSON") from error

    def _reply_in(self, answer: Any) -> str:
        match answer:
            case {"choices": [{"finish_reason": "content_filter"}, *_]}:
                raise _NoReply("its content filter stopped the reply")
            case {"choices": [{"message": {"content": "" | None}, "finish_reason": "length"}, *_]}:
                raise _NoReply(
                    "the tokens ran out before the reply began; raise --max-tokens, "
                    "for which a probe needs --overwrite"
                )
            case {"choices": [{"message": {"content": str(reply)}}, *_]}:
                return reply.lstrip()
            case {"choices": [{"text": str(reply)}, *_]}:
                return reply
        raise _NoReply(f"its answer has no `choices` with a text: {json.dumps(answer)}")

    def _check(self, body: dict[str, Any]) -> None:
        """One request with no retries, so that a wrong URL, key or setting shows at once."""
        try:
            answer = self._post(self._client.with_options(max_retries=0), body)
        except (openai.RateLimitError, openai.InternalServerError, _NoReply) as error:
            log.warning("%s is there, but %s.", self._url, self._cause(error))
        except openai.APIError as error:
            if getattr(error, "status_code", None) not in (408, 409):  # these pass, as 429 does
                raise self._refusal(error) from None
        else:
            if not isinstance(answer, dict):
                raise JobError(
                    f"{self._url}/{self._route} answers with no JSON object, so it is no "
                    "OpenAI-compatible route. Check --endpoint; it usually ends in /v1."
                )
            if "error" in answer and not answer.get("choices"):
                raise self._refusal(_NoReply(f"it answers {json.dumps(answer)}"))
        self._reached = True

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, openai.AuthenticationError | openai.NotFoundError):
            raise self._refusal(error)
        cause = self._cause(error)
        if cause not in self._causes and len(self._causes) < _MOST_WARNINGS:
            self._causes.add(cause)
            log.warning("A prompt stays unanswered by %s: %s.", self._url, cause)
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            raise RunError(
                f"{self._url} left {MOST_FAILURES_IN_A_ROW} prompts in a row unanswered; lastly "
                f"{cause}. Run the same command when it is well, or with a lower --concurrency."
            )

    def _refusal(self, error: Exception) -> JobError:
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            remedy = f"{'Check the' if self._key else 'Put a'} key in ${self._target.key_variable}."
        elif isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError):
            remedy = "Check --model and --chat. --setting NAME=null leaves a refused setting out."
        elif isinstance(error, openai.APIConnectionError):
            remedy = "Check --endpoint and --timeout, and that the server is up."
        else:
            remedy = "Check --endpoint (it usually ends in /v1), --model and --chat."
        return JobError(f"Cannot use {self._url}/{self._route}: {self._cause(error)}. {remedy}")

    def _cause(self, error: Exception) -> str:
        if isinstance(error, openai.APIStatusError):
            cause = f"it answers {error.status_code} {error.response.text}"
        elif isinstance(error, openai.APIConnectionError):
            cause = f"it gives no answer ({error.__cause__ or error})"
        else:
            cause = str(error)
        # Servers quote the key that they refuse.
        return " ".join((cause.replace(self._key, "***") if self._key else cause).split())[:300]


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or parts.query or not url.isprintable():
        # Not quoted, since it may hold a password.
        raise JobError(
            "--endpoint must be a URL such as http://127.0.0.1:8000/v1, with no password or query. "
            "The key comes from the environment."
        )
    return url.rstrip("/")


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise JobError(f"${variable} holds characters that no key has. Set it again.")
    return key
