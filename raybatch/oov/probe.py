"""Finding a model's lost characters by asking it to repeat them.

A character that shows in a reply is known. One that does not may only have been fumbled, so it is
asked for again, alone and inside words, and is lost only if every one of those replies lacks it.
"""

import logging
import time
from dataclasses import asdict, replace

from raybatch import files
from raybatch.errors import JobError
from raybatch.oov.asking import Replier, Target
from raybatch.oov.opening import open_target
from raybatch.oov.repeating import Questions
from raybatch.oov.vocabulary import Vocabulary, spell
from raybatch.progress import progress

log = logging.getLogger("raybatch")

SAVE_EVERY_S = 1
_CONTROL = "bank"  # any model that follows the prompt can repeat it
_WAVES = 4  # of prompts in a round: enough to keep the model busy, and little to lose


def probe(
    target: Target, characters: str, questions: Questions, output: str, *, overwrite: bool = False
) -> Vocabulary:
    """Probe the `characters` that `output` has not settled yet, saving there along the way."""
    output = files.absolute(output, ".")
    settings = files.digest(target.identity(), asdict(questions))
    start = Vocabulary(model=target.model, known="", oov="", probe=settings)
    if files.exists(output) and not overwrite:
        start = _earlier(output, settings)
    findings = _Findings(start, characters, output)
    waiting = spell(set(characters) - findings.known - findings.oov)
    if len(waiting) < len(characters):
        log.info("%s settles %s characters already.", output, f"{len(characters) - len(waiting):,}")
    if waiting:
        replier = open_target(target)
        _check_understanding(replier, questions)
        size = _WAVES * replier.width * questions.k
        try:
            with progress("Probing", len(waiting), "characters") as advance:
                for first in range(0, len(waiting), size):
                    _settle(waiting[first : first + size], replier, questions, findings)
                    advance(min(first + size, len(waiting)))
        finally:
            findings.save_news()
    return findings.save()


class _Findings:
    """All that is not yet known or lost is saved as `unanswered`, so any saved file resumes."""

    def __init__(self, start: Vocabulary, characters: str, output: str) -> None:
        self.known, self.oov = set(start.known), set(start.oov)
        self._start, self._output = start, output
        self._asked = {*characters, *start.unanswered}
        self._has_news, self._saved_at = False, -float("inf")

    def add(self, verdict: set[str], character: str) -> None:
        verdict.add(character)
        self._has_news = True
        if time.monotonic() - self._saved_at >= SAVE_EVERY_S:
            self.save()

    def save_news(self) -> None:
        if self._has_news:
            self.save()

    def save(self) -> Vocabulary:
        vocabulary = replace(
            self._start,
            known=spell(self.known),
            oov=spell(self.oov),
            unanswered=spell(self._asked - self.known - self.oov),
        )
        self._has_news, self._saved_at = False, time.monotonic()
        vocabulary.save(self._output)
        return vocabulary


def _check_understanding(replier: Replier, questions: Questions) -> None:
    """A preamble such as "Sure, here it is:" would make its letters known and all others lost."""
    for _, reply in replier.ask([questions.about(_CONTROL)], max_tokens=questions.reply_tokens):
        if reply is not None and _CONTROL not in reply:
            log.warning(
                "Asked to repeat %r, the model replied %r, so this probe's findings may be wrong. "
                "Stop it, and try another --prompt, or with or without --chat.",
                _CONTROL,
                reply,
            )


def _settle(characters: str, replier: Replier, questions: Questions, findings: _Findings) -> None:
    def ask(groups: list[str], prompts: list[str]) -> set[str]:
        """Note the characters that come back, and give those that a reply lacked."""
        lacking = set()
        for index, reply in replier.ask(prompts, max_tokens=questions.reply_tokens):
            if reply is None:
                continue
            for character in groups[index]:
                if character in reply:
                    findings.add(findings.known, character)
                else:
                    lacking.add(character)
        return lacking

    groups = [characters[i : i + questions.k] for i in range(0, len(characters), questions.k)]
    lacking = ask(groups, [questions.about(group) for group in groups])
    # A group that went unanswered gets its second chance too: one of its members may be the cause.
    doubtful = {c: questions.again(c) for c in characters if c not in findings.known}
    for turn in range(max(map(len, doubtful.values()), default=0)):
        lacking = ask(list(doubtful), [prompts[turn] for prompts in doubtful.values()])
        doubtful = {c: prompts for c, prompts in doubtful.items() if c in lacking}
    for character in sorted(lacking):
        findings.add(findings.oov, character)


def _earlier(output: str, settings: str) -> Vocabulary:
    remedy = "Choose another -o, or start it afresh with --overwrite."
    try:
        earlier = Vocabulary.load(output)
    except JobError as error:
        raise JobError(f"{output} exists, and is no vocabulary to resume. {remedy}") from error
    if earlier.probe != settings:
        raise JobError(f"{output} was probed with another model, endpoint or settings. {remedy}")
    return earlier
