"""The mapping between tokens and token ids."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat

END, UNKNOWN, START = "</s>", "<unk>", "<s>"
END_ID, UNKNOWN_ID = 0, 1
PADDING = -1  # a target id that the loss and the metrics ignore


class Vocabulary:
    """The end-of-sentence token, the unknown token, then the others by descending frequency."""

    def __init__(self, words: Sequence[str], counts: list[int] | None = None) -> None:
        self.words = list(words)
        self.counts = counts  # of each token in the training text; None for an imported model
        self.ids = {word: index for index, word in enumerate(words)}

    @classmethod
    def from_counts(
        cls, counts: Mapping[str, int], min_count: int = 1, max_size: int | None = None
    ) -> "Vocabulary":
        """Build a vocabulary of up to `max_size` tokens whose `counts` reach `min_count`."""
        frequent = {word for word, count in counts.items() if count >= min_count} - {END, UNKNOWN}
        # Break ties alphabetically, so that ids do not depend on the order of the text.
        words = [END, UNKNOWN, *sorted(frequent, key=lambda word: (-counts[word], word))][:max_size]
        retained_counts = [counts.get(word, 0) for word in words]
        retained_counts[UNKNOWN_ID] += sum(counts.values()) - sum(retained_counts)
        return cls(words, retained_counts)

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, words: Iterable[str]) -> Iterable[int]:
        """Map `words` to ids, with `UNKNOWN_ID` for out-of-vocabulary words."""
        return map(self.ids.get, words, repeat(UNKNOWN_ID))

    def decode(self, ids: Iterable[int]) -> list[str]:
        """Map `ids` to tokens."""
        return [self.words[index] for index in ids]
