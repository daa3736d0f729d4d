"""The `data` settings as one object: a corpus, how it is tokenized, and how it is batched."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import rnnlab.data.corpora.captions
import rnnlab.data.corpora.parallel  # noqa: F401  (which registers them)
from rnnlab.config.validation import ConfigSection, Count, get_defaults
from rnnlab.data.batching import DEFAULT_BPTT_LENGTH
from rnnlab.data.codec import Codec
from rnnlab.data.corpora.base import Corpus
from rnnlab.data.encoded import EncodedCorpus
from rnnlab.data.images import ImageEncoder
from rnnlab.data.sentences import TextLayout
from rnnlab.data.tokenization import Tokenization
from rnnlab.data.tokenizers import FORMAT_2_WORD_PATTERN
from rnnlab.data.word_list import is_word_list
from rnnlab.errors import UserError, require
from rnnlab.models.interface import Context
from rnnlab.runs.saved_model import has_codec, load_codec


@dataclass(frozen=True)
class BatchingConfig:
    context: Context = "stream"  # whether the state carries across sentences
    # Sequences in a batch, over all processes together; None: 48, or fewer for a small corpus.
    batch_size: Count | None = None
    window: Count = DEFAULT_BPTT_LENGTH  # the BPTT length
    vary_window: bool = False  # draw each step's BPTT length at random, as AWD-LSTM does
    shift_windows: bool = False  # start each later epoch at a random position of the text


def get_data_defaults(corpus: type[Corpus], corpus_defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the default `data` section of `corpus`, which has `corpus_defaults` itself."""
    shared = get_defaults(TextLayout) | get_defaults(Tokenization) | get_defaults(BatchingConfig)
    return {"corpus": corpus.registered_name} | corpus_defaults | shared | corpus.defaults


def list_paths(value: Any) -> list[Path]:
    """Return the paths in the setting `value`, which is None, a path or a list of paths."""
    names = value if isinstance(value, list | tuple) else [value]
    return [Path(str(name)).expanduser() for name in names if name is not None]


def make_absolute(value: Any) -> str | list[str]:
    """Return the setting `value`, a path or a list of paths, so that it works in any directory."""
    paths = [str(path.absolute()) for path in list_paths(value)]
    return paths if isinstance(value, list | tuple) else paths[0]


class DataConfig:
    def __init__(self, values: dict[str, Any], run: Path | None = None) -> None:
        """Validate the `data` section, `values`. `run` is any run that was trained with it."""
        self.values, self.run = values, run
        with ConfigSection("data", values) as data:
            cls = Corpus.get_class(data.get("corpus"), "data.corpus")
            values |= cls.defaults | values
            self.corpus_reader, self.layout = data.build(cls), data.build(TextLayout)
            self.tokenization, self.batching = data.build(Tokenization), data.build(BatchingConfig)
        if cls.source_kind:
            fixed = get_defaults(TextLayout)
            fixed |= {"vary_window": False, "shift_windows": False}
            fixed |= {"unit": "line", "context": "sentence"}
            for key in fixed:
                require(values[key] == fixed[key], f"data.{key} does not apply to paired sentences")

    def check_source(self, source_kind: str | None, family: str) -> None:
        """Raise UserError unless the corpus has the `source_kind` of the model `family`."""
        if source_kind != self.corpus_reader.source_kind:
            require(source_kind is not None, f"data={self.values['corpus']} needs model=seq2seq")
            raise UserError(f"model={family} needs data=parallel or data=captions")

    @cached_property
    def corpus(self) -> EncodedCorpus:
        if isinstance(self.corpus_reader, ImageEncoder):  # the run records the encoder's content
            reader = self.corpus_reader = self.corpus_reader.resolve_encoder()
            self.values |= {"resolution": reader.resolution, "encoder_hash": reader.encoder_hash}
        return self.corpus_reader.prepare(self.layout, self.tokenization, self._load_reused_codec())

    def _load_reused_codec(self) -> Codec | None:
        vocabulary = self.tokenization.vocabulary
        if self.run and has_codec(self.run):
            codec = load_codec(self.run)
            # A run stores the codec that it reused, so the original can be deleted. It also keeps
            # the word tokenizer of its release.
            is_older = codec.tokenizer.definition() == FORMAT_2_WORD_PATTERN
            if vocabulary or self.tokenization.is_from_file or is_older:
                return codec
        if not vocabulary or is_word_list(vocabulary):
            return None
        return load_codec(Path(vocabulary).expanduser())
