"""Moses's tokenisation, which most models trained on BPE expect."""

from mtdist.errors import ConfigError


class MosesTokenizer:
    def __init__(self, language: str, *, split_dashes: bool = True, escape: bool = True) -> None:
        try:
            import sacremoses
        except ImportError:
            raise ConfigError("Moses tokenisation needs: pip install sacremoses") from None
        self._tokenizer = sacremoses.MosesTokenizer(language)
        self._detokenizer = sacremoses.MosesDetokenizer(language)
        self._options = {"aggressive_dash_splits": split_dashes, "escape": escape}

    def split(self, sentence: str) -> str:
        return str(self._tokenizer.tokenize(sentence, return_str=True, **self._options))

    def join(self, tokens: str) -> str:
        return str(self._detokenizer.detokenize(tokens.split()))
