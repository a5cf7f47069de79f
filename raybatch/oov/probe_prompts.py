"""The prompts that ask a model to repeat characters."""

from dataclasses import dataclass

from fontTools.unicodedata import script

from raybatch.errors import JobError

PLACEHOLDER = "{text}"


@dataclass(frozen=True)
class _Script:
    letters: tuple[str, str]  # the two examples for a group of k are the first k of each
    words: tuple[str, ...]  # with a place for the character


_LATIN = _Script(("atendsor", "olisumbe"), ("ma{text}ta", "sl{text}va", "kom{text}nata"))
_CYRILLIC = _Script(("натесоми", "ролидука"), ("ма{text}та", "сл{text}ва", "комн{text}та"))
_KOREAN = _Script(
    ("가나다라마바사아", "하고이지도리기서"), ("가{text}다", "{text}이", "우리{text}")
)
_JAPANESE = _Script(
    ("あいうえおかきく", "日本の人と大きな"), ("お{text}さん", "{text}の", "この{text}")
)
_SCRIPTS = {"Cyrl": _CYRILLIC, "Hang": _KOREAN} | dict.fromkeys(("Hira", "Kana", "Hani"), _JAPANESE)


@dataclass(frozen=True)
class ProbePrompts:
    """How a probe asks. Examples and words that are not given follow the character's script."""

    k: int = 2
    prompt: str = "Text: {text}\nCopy of the text:"
    examples: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    ask_again: bool = True
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        for option, value in [("--prompt", self.prompt), *(("--word", w) for w in self.words)]:
            if PLACEHOLDER not in value:
                raise JobError(f"{option} {value!r}: write {PLACEHOLDER} where the characters go.")

    @property
    def reply_tokens(self) -> int:
        """Enough for a reply that spells every character in bytes."""
        return self.max_tokens or 12 + 4 * self.k

    def about(self, group: str) -> str:
        letters = _script_of(group[0]).letters
        return self._with_examples(group, [example[: len(group)] for example in letters])

    def again(self, character: str) -> list[str]:
        """The further prompts for a character that its group's reply lacked.

        A word is its own example. That helps a weak model, which would transliterate it otherwise,
        and gives nothing away: a model that loses the character loses it in the example too.
        """
        if not self.ask_again:
            return []
        words = [
            w.replace(PLACEHOLDER, character) for w in self.words or _script_of(character).words
        ]
        alone = [self.about(character)] if self.k > 1 else []
        return alone + [self._with_examples(word, [word, word]) for word in words]

    def _with_examples(self, text: str, built_in: list[str]) -> str:
        shown = [f"{self.prompt.replace(PLACEHOLDER, e)} {e}" for e in self.examples or built_in]
        return "\n\n".join([*shown, self.prompt.replace(PLACEHOLDER, text)])


def _script_of(character: str) -> _Script:
    return _SCRIPTS.get(script(character), _LATIN)
