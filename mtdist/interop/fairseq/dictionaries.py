"""This module finds and checks the dictionaries of a fairseq checkpoint, which holds none."""

from dataclasses import dataclass
from pathlib import Path

from mtdist.config.sections.data import DataBinConfig
from mtdist.data.databin.reader import DataBin, locate_dictionary
from mtdist.errors import ConfigError, DataError
from mtdist.text.dictionary import Dictionary
from mtdist.text.native_tokenizer import as_native
from mtdist.text.tokenizer import Tokenizer

Languages = tuple[str | None, str | None]


@dataclass(frozen=True)
class DictionaryClues:
    """This class holds what the fairseq checkpoint at `path` reveals about its dictionaries."""

    path: Path
    languages: Languages
    """The source and target codes, which fairseq stores only if the user gave them."""
    sizes: tuple[int, int]
    """The numbers of source and target symbols."""
    joined: bool
    """Whether the model needs one dictionary for both languages."""

    def has_dictionaries(self, folder: Path, asked: Languages) -> bool:
        """Return whether `folder` has dictionaries for the `asked` or the stored languages."""
        source, target = (a or stored for a, stored in zip(asked, self.languages, strict=True))
        return bool(self._list_directions(folder, source, target))

    def load_tokenizer(self, folder: Path, asked: Languages) -> Tokenizer:
        """Load the tokenizer from the dictionaries and sentencepiece models in `folder`."""
        source, target = (a or stored for a, stored in zip(asked, self.languages, strict=True))
        pairs = self._list_directions(folder, source, target)
        if not pairs:
            files = f"dict.{source or 'SOURCE'}.txt and dict.{target or 'TARGET'}.txt"
            raise DataError(
                f"{self.path} is a fairseq checkpoint, which holds no dictionaries, and {folder} "
                f"lacks {files}.\nCopy them there from its data-bin. Any command but train "
                "can also take the data-bin as --data."
            )
        if len(pairs) == 1:
            source, target = pairs[0]
        elif not any(folder.glob("*.idx")):  # in a data-bin, the file names give the direction
            raise ConfigError(
                f"{self.path} does not record its languages, and the dictionaries in {folder} fit "
                f"{' or '.join(map('-'.join, pairs))}. Choose with --source-lang and --target-lang."
            )
        config = DataBinConfig(data=folder, source_lang=source, target_lang=target)
        return DataBin(config).tokenizer

    def require_fit(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer whose languages or dictionaries cannot be the checkpoint's."""
        for stored, language in zip(self.languages, tokenizer.language_pairs[0], strict=True):
            if stored not in (None, language):
                raise DataError(
                    f"{self.path} translates {'-'.join(code or '?' for code in self.languages)}, "
                    f"but the data is {tokenizer.languages}. "
                    "Check --source-lang and --target-lang."
                )
        sizes = tokenizer.source_size, tokenizer.target_size
        if sizes != self.sizes:
            remedy = "Use the dictionaries that the model was trained with."
            if sizes[::-1] == self.sizes:
                remedy = (
                    "They would fit the other way round: check --source-lang and --target-lang."
                )
            raise DataError(
                f"{self.path} has {self.sizes[0]} source and {self.sizes[1]} target symbols, but "
                f"the {tokenizer.languages} dictionaries have {sizes[0]} and {sizes[1]}.\n" + remedy
            )
        source, target = (side.dictionary for side in as_native(tokenizer).sides)
        if self.joined and (difference := source.find_difference(target)):
            raise DataError(
                f"{self.path} was trained with a joined dictionary, but these two differ: "
                f"{difference}.\nUse the dictionary that it was trained with."
            )

    def _list_directions(
        self, folder: Path, source: str | None, target: str | None
    ) -> list[tuple[str, str]]:
        """Return the directions that `folder` has dictionaries for, narrowed down by size."""
        codes = sorted(file.name[len("dict.") : -len(".txt")] for file in folder.glob("dict.*.txt"))
        pairs = [(a, b) for a in codes for b in codes if a != b]
        pairs = [(a, b) for a, b in pairs if source in (None, a) and target in (None, b)]
        if len(pairs) < 2:
            return pairs
        size_of = {code: len(Dictionary.load(locate_dictionary(folder, code))) for code in codes}
        fitting = [(a, b) for a, b in pairs if (size_of[a], size_of[b]) == self.sizes]
        return fitting or pairs[:1]  # `require_fit` then gives the sizes
