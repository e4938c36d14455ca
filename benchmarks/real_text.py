"""This benchmark measures how a model copes with paragraphs, ALL CAPS, and spans such as URLs.

Run it as `python -m benchmarks.real_text CHECKPOINT CORPUS`, with a test corpus that has one
sentence on each line. It exits with 1 if the model misses a target.
"""

import argparse
import random
import string
import sys
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import sacrebleu

from mtdist import Translator
from mtdist.config.commands.translate import TranslatorConfig
from mtdist.config.parsing.resolve import resolve
from mtdist.config.sections.corpora import CorpusEntry, CorpusFormatConfig
from mtdist.data.readers.opening import open_corpus
from mtdist.decoding.models import load_models
from mtdist.decoding.searcher import Searcher
from mtdist.text.raw.placeholders import PLACEHOLDERS, has_placeholders
from mtdist.text.raw.segments import LineSegmenter
from mtdist.text.raw.sentences import join_sentences
from mtdist.text.tokenizer import LanguagePair

SENTENCES_IN_PARAGRAPH = 6
MAX_BLEU_LOSS = {"splitting": 0.1, "paragraphs": 1.0, "ALL CAPS": 5.0}
MIN_SHARE_KEPT = 0.9
# The noise of training makes random strings. These are real, and most have forms that it lacks.
SPANS = {
    "URL": [
        "https://en.wikipedia.org/wiki/Bank_(geography)",
        "http://shop.acme.de:8080/orders/7781?lang=en&ref=a%20b#top",
        "youtu.be/dQw4w9WgXcQ",
        "ftp://ftp.gnu.org/gnu/hello-2.12.tar.gz",
    ],
    "address": ["anna.schmidt+news@mail.example.org", "o'neil@tcd.ie", "@NASA_JPL", "#MeToo"],
    "price": ["€1,234.56", "US$19.99", "3 499,00 €", "₩1,000,000", "₹1,25,000"],
    "code": ["1Z999AA10123456784", "+49 30 901820", "978-3-16-148410-0", "192.168.0.1"],
    "emoji": ["👩\u200d👩\u200d👧", "🇩🇪", "1\ufe0f\u20e3", "🧑🏽\u200d🚀", "🫠", "😀"],
    "name": ["Наталья Иванова", "Σωκράτης", "東京タワー", "محمد علي", "თბილისი", "Wałęsa"],
}


def insert_spans(sources: list[str]) -> list[tuple[str, str, str]]:
    """Return a kind of span, a span, and the source with that span at a random place."""
    generator, cases = random.Random(0), []
    for index, source in enumerate(sources):
        kind, words = list(SPANS)[index % len(SPANS)], source.split(" ")
        span = generator.choice(SPANS[kind])
        words.insert(generator.randint(0, len(words)), span)
        cases.append((kind, span, " ".join(words)))
    return cases


def find_copied_spans(path: Path, options: dict, pair: LanguagePair, lines: list[str]) -> dict:
    """Return whether the model itself copied a span, by line index and span, if it was given it."""
    config = resolve(TranslatorConfig, [], options)
    ensemble, tokenizer, _ = load_models(path, config.dictionaries, config.decoding.device)
    if not has_placeholders(tokenizer):
        return {}
    searcher = Searcher(ensemble, tokenizer.special_ids, config.decoding)
    by_line = LineSegmenter(tokenizer, pair, searcher.max_source_positions).segment(lines).lines
    given = [(i, s) for i, line in enumerate(by_line) for s in line if s.source and s.marked.spans]
    copied = {}
    for result in searcher.search_segments([s.source for _, s in given], [i for i, _ in given]):
        (index, segment), text = given[result.index], tokenizer.decode(result.hypotheses[0].tokens)
        for span, placeholder in zip(segment.marked.spans, PLACEHOLDERS, strict=False):
            copied[index, span] = placeholder in text
    return copied


def make_paragraphs(lines: list[str]) -> list[str]:
    starts = range(0, len(lines), SENTENCES_IN_PARAGRAPH)
    return [join_sentences(lines[start : start + SENTENCES_IN_PARAGRAPH]) for start in starts]


def shout_longest_word(line: str) -> str:
    word = max(line.split(" "), key=len)
    return line.replace(word, word.upper(), 1)


def score(hypotheses: list[str], references: list[str], ignores_case: bool = False) -> float:
    if ignores_case:  # casefold, since capitals write ß as SS
        hypotheses, references = ([*map(str.casefold, side)] for side in (hypotheses, references))
    return sacrebleu.corpus_bleu(hypotheses, [references]).score


def report_bleu(translator: Translator, whole: Translator, sources: list, references: list) -> bool:
    """Print each BLEU beside its baseline, and return whether all losses are within the targets."""
    clean, paragraphs = translator.translate(sources), make_paragraphs(sources)
    joined = make_paragraphs(references)
    by_sentence = score(make_paragraphs(clean), joined)
    caseless = score(clean, references, ignores_case=True)
    # No splitter can see the end of a sentence that lacks its full stop.
    ended = [index for index, source in enumerate(sources) if not source[-1:].isalnum()]
    ended_sources, ended_clean, ended_references = (
        make_paragraphs([side[index] for index in ended]) for side in (sources, clean, references)
    )

    def score_in_case(change: Callable[[str], str]) -> float:
        return score(translator.translate(map(change, sources)), references, ignores_case=True)

    rows = {
        "splitting": (score(whole.translate(sources), references), score(clean, references)),
        "paragraphs": (by_sentence, score(translator.translate(paragraphs), joined)),
        "paragraphs, not split": (by_sentence, score(whole.translate(paragraphs), joined)),
        "paragraphs, all stops": (
            score(ended_clean, ended_references),
            score(translator.translate(ended_sources), ended_references),
        ),
        "ALL CAPS": (caseless, score_in_case(str.upper)),
        "Title Case": (caseless, score_in_case(string.capwords)),
        "one SHOUTED word": (caseless, score_in_case(shout_longest_word)),
    }
    print(f"{'BLEU':24}{'without':>8}{'with':>8}")
    for name, (before, after) in rows.items():
        print(f"{name:24}{before:8.2f}{after:8.2f}")
    return all(rows[name][0] - rows[name][1] < most for name, most in MAX_BLEU_LOSS.items())


def report_spans(cases: list[tuple[str, str, str]], copied: dict, translations: list[str]) -> bool:
    """Print a row for each kind of span, and return whether enough of them came through."""
    counts = {kind: Counter() for kind in [*SPANS, "all"]}
    for index, ((kind, span, _), translation) in enumerate(zip(cases, translations, strict=True)):
        for count in (counts[kind], counts["all"]):
            count.update(inserted=1, kept=int(span in translation))
            if (index, span) in copied:
                count.update(given=1, copied=int(copied[index, span]))
    print(f"\n{'spans':10}{'inserted':>9}{'given to the model':>20}{'it copied':>11}{'kept':>7}")
    for kind, n in counts.items():
        shares = n["copied"] / max(1, n["given"]), n["kept"] / max(1, n["inserted"])
        print(f"{kind:10}{n['inserted']:9}{n['given']:20}{shares[0]:11.0%}{shares[1]:7.0%}")
    return counts["all"]["kept"] >= MIN_SHARE_KEPT * len(cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("corpus", type=Path, help="a test corpus, in any form that train reads")
    parser.add_argument("--lines", type=int, help="use only this many of its first pairs")
    parser.add_argument("-t", "--target-lang", help="for a model with several target languages")
    parser.add_argument("--beam", type=int, default=5)
    arguments = parser.parse_args()
    path, options = arguments.checkpoint, {"beam": arguments.beam}
    options["target_lang"] = arguments.target_lang
    translator = Translator(path, **options)
    whole = Translator(path, **options, no_sentence_split=True)
    pair = translator._choose_direction()
    (corpus,) = open_corpus(CorpusEntry(path=arguments.corpus), [pair], CorpusFormatConfig())
    _, sources, references = map(
        list, zip(*islice(corpus.read_rows(), arguments.lines), strict=True)
    )

    print(f"{pair}, {len(sources)} lines, beam {arguments.beam}\n")
    keeps_bleu = report_bleu(translator, whole, sources, references)
    cases = insert_spans(sources)
    lines = [line for *_, line in cases]
    copied = find_copied_spans(path, options, pair, lines)
    keeps_spans = report_spans(cases, copied, translator.translate(lines))
    sys.exit(not (keeps_bleu and keeps_spans))


if __name__ == "__main__":
    main()
