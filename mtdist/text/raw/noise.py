"""This module makes noisy copies of pairs, from which a model learns to copy and to follow case.

Clean corpora have few URLs, prices or emoji, so a model drops or garbles them. As in Mozilla's
OpusTrainer, the same random span is put into both sides of a pair, or both sides change case.
Most spans are placeholders, since those are what a model gets when mtdist translates.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence

# Each script is a range of code points, and the length of a typical name in it.
_SCRIPTS = {
    "Latin": (0x0061, 0x007A, 7),
    "Greek": (0x03B1, 0x03C9, 6),
    "Cyrillic": (0x0430, 0x044F, 6),
    "Armenian": (0x0561, 0x0586, 5),
    "Hebrew": (0x05D0, 0x05EA, 5),
    "Arabic": (0x0627, 0x063A, 5),
    "Devanagari": (0x0905, 0x0928, 4),
    "Thai": (0x0E01, 0x0E2E, 4),
    "Kana": (0x30A2, 0x30F3, 4),
    "Han": (0x4E00, 0x9FA5, 3),
    "Hangul": (0xAC00, 0xD7A3, 3),
}
_EMOJI_RANGES = [(0x1F600, 0x1F64F), (0x1F300, 0x1F5FF), (0x1F680, 0x1F6C5), (0x1F90D, 0x1F9FF)]
_SYMBOL_RANGES = [(0x2600, 0x27BF), (0x2190, 0x21FF)]
_SKIN_TONES, _EMOJI_STYLE = (0x1F3FB, 0x1F3FF), "\ufe0f"
_DOMAINS = "com com org net io de fr co.uk edu gov info eu".split()
_CURRENCIES = "$$€€£¥₹"
_ASCII_WORD = re.compile(r"[A-Za-z]{2,12}")
_FINAL_PUNCTUATION = re.compile(r"\s*[.!?。！？]*$")  # noqa: RUF001
_WORD = re.compile(r"(?<![\w<])(?:\d[\d.,:]*\d|\w{4,})(?![\w>])")
_SURROUNDINGS = ("{}",) * 9 + ("({})", "{},", "{}:")
# Of the noisy pairs, these shares change case and spell out a span. The rest get placeholders.
_CASE_SHARE, _SPELLED_SHARE = 0.1, 0.25
_OWN_SCRIPT_SHARE = 0.01


class NoiseMaker:
    """A noise maker adds random spans to pairs. `sources` is a sample of the source text."""

    def __init__(self, sources: Sequence[str], placeholders: Sequence[str] = ()) -> None:
        self._random, self._placeholders = random.Random(0), placeholders
        text = " ".join(sources)
        self._words: list[str] = _ASCII_WORD.findall(text.lower())
        # Words in the source's own script must be translated, so they are never copied.
        counts = Counter(map(ord, text))
        self._foreign_scripts = [
            (first, last, length)
            for first, last, length in _SCRIPTS.values()
            if sum(n for code, n in counts.items() if first <= code <= last)
            <= _OWN_SCRIPT_SHARE * len(text)
        ]
        self._span_makers: list[Callable[[], str]] = [
            *(self._make_emoji, self._make_name, self._make_url),
            *(self._make_address, self._make_price, self._make_code),
        ]

    def seed(self, key: str) -> None:
        """Start the series of random numbers that belongs to `key`."""
        self._random.seed(key)

    def add_noise(self, source: str, target: str) -> tuple[str, str]:
        """Return the pair in another case, or with the same spans or placeholders in both sides."""
        choice, draw = self._random.choice, self._random.random()
        if draw < _CASE_SHARE and source.lower() != source.upper():
            if self._random.random() < 1 / 3:  # as in a chat
                return source.lower(), target
            change = str.upper if self._random.random() < 2 / 3 else string.capwords
            return change(source), change(target)
        if draw < _CASE_SHARE + _SPELLED_SHARE or not self._placeholders:
            return self._insert_in_both(choice(self._span_makers)(), source, target)
        for placeholder in self._random.sample(self._placeholders, choice([1, 1, 1, 2, 2, 3])):
            # A word that both sides share is a name or a number, and shows where a span belongs.
            in_target = _WORD.findall(target)
            in_source = _WORD.findall(source)
            shared = [w for w in in_source if in_source.count(w) == in_target.count(w) == 1]
            if shared and self._random.random() < 0.5:
                word = re.compile(rf"(?<![\w<]){re.escape(choice(shared))}(?![\w>])")
                source, target = (word.sub(placeholder, side, 1) for side in (source, target))
            else:
                span = choice(_SURROUNDINGS).format(placeholder)
                source, target = self._insert_in_both(span, source, target)
        return source, target

    def _insert_in_both(self, span: str, source: str, target: str) -> tuple[str, str]:
        # No word alignment is known, so the span goes equally far into both sides.
        place = self._random.choice([0, 1, 1, self._random.random(), self._random.random()])
        is_inside = self._random.random() < 0.5
        return _insert(span, source, place, is_inside), _insert(span, target, place, is_inside)

    def _make_emoji(self) -> str:
        def make_one() -> str:
            if self._random.random() < 0.2:
                symbol = self._draw_character(*self._random.choice(_SYMBOL_RANGES))
                return symbol + self._random.choice(["", _EMOJI_STYLE])
            tone = self._draw_character(*_SKIN_TONES) * (self._random.random() < 0.1)
            return self._draw_character(*self._random.choice(_EMOJI_RANGES)) + tone

        return "".join(make_one() for _ in range(self._random.choice([1, 1, 1, 2])))

    def _make_name(self) -> str:
        first, last, length = self._random.choice(self._foreign_scripts)
        count = self._random.randint(2, length + 1)
        return "".join(self._draw_character(first, last) for _ in range(count)).capitalize()

    def _make_url(self) -> str:
        choice = self._random.choice
        start = choice(["https://", "https://", "https://www.", "http://", "www."])
        path = "".join(f"/{self._make_label()}" for _ in range(choice([0, 1, 1, 2])))
        query = f"?{self._make_word()}={self._make_digits(4)}"
        end = choice(["", "", "", ".html", query]) if path else ""
        return f"{start}{self._make_label()}.{choice(_DOMAINS)}{path}{end}"

    def _make_address(self) -> str:
        if self._random.random() < 0.25:
            return self._random.choice("@#") + self._make_label()
        user = self._make_label(separators="._")
        return f"{user}@{self._make_word()}.{self._random.choice(_DOMAINS)}"

    def _make_price(self) -> str:
        choice = self._random.choice
        thousands, point = (",", ".") if self._random.random() < 2 / 3 else (".", ",")
        amount = f"{int(10 ** self._random.uniform(0, 5.5)):,}".replace(",", thousands)
        amount += choice(["", f"{point}{self._random.randrange(100):02}"])
        currency = choice(_CURRENCIES)
        return choice([currency + amount, currency + amount, amount + currency, f"{amount}%"])

    def _make_code(self) -> str:
        """Return something like an order number, a telephone number, a date or a version."""
        separator = self._random.choice("--./:")
        groups = [self._make_digits(4) for _ in range(self._random.randint(1, 3))]
        letters = "".join(self._random.choices(string.ascii_uppercase, k=3))
        start = self._random.choice(["", "", "#", "+", letters[:2], f"{letters}-"])
        return start + separator.join(groups)

    def _make_label(self, separators: str = "-_") -> str:
        word, separator = self._make_word(), self._random.choice(separators)
        size = self._random.randint(3, 7)
        token = "".join(self._random.choices(string.ascii_letters + string.digits, k=size))
        joined, numbered = word + separator + self._make_word(), word + self._make_digits(3)
        return self._random.choice([word, word, joined, numbered, token])

    def _make_word(self) -> str:
        if self._words and self._random.random() < 0.7:
            return self._random.choice(self._words)
        return "".join(self._random.choices(string.ascii_lowercase, k=self._random.randint(2, 7)))

    def _make_digits(self, most: int) -> str:
        return "".join(self._random.choices(string.digits, k=self._random.randint(1, most)))

    def _draw_character(self, first: int, last: int) -> str:
        return chr(self._random.randint(first, last))


def _insert(span: str, sentence: str, place: float, is_inside: bool) -> str:
    """Put `span` between two words, at a `place` from 0 to 1.

    At the end, the span goes before the final punctuation if it `is_inside` the sentence.
    """
    if place == 1 and is_inside:
        return _FINAL_PUNCTUATION.sub(lambda end: f" {span}{end[0]}", sentence, count=1)
    words = sentence.split(" ")
    words.insert(round(place * len(words)), span)
    return " ".join(words)
