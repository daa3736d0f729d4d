"""WER, CER and BLEU of any choice of one hypothesis from each n-best list."""

from abc import ABC, abstractmethod
from collections import Counter

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from rnnlab.errors import require
from rnnlab.evaluation.text_metrics import BleuScorer
from rnnlab.inference.rescoring import NbestRescorer, Table
from rnnlab.inference.spoken_units import is_mostly_unspaced, split_spoken_units

Totals = NDArray[np.float64]  # [K]: statistics, summed over the utterances


class NbestMetric(ABC):
    name: str
    sign: int  # 1 if lower is better, otherwise -1
    statistics: NDArray[np.float64]  # [utterances, max list size, K]

    @abstractmethod
    def compute_from_totals(self, totals: Totals) -> float: ...

    @abstractmethod
    def get_oracle_scores(self) -> Table:
        """Return scores that are highest for each list's best hypothesis."""

    def compute_from_expectations(self, totals: Totals) -> float:
        """Return the metric of fractional `totals`."""
        # Every metric is a ratio of counts, and sacrebleu takes only integers.
        return self.compute_from_totals(totals * 2.0**40)

    def select_statistics(self, scores: Table) -> NDArray[np.float64]:
        """Return the statistics [utterances, K] of the hypotheses with the highest `scores`."""
        return self.statistics[np.arange(len(scores)), scores.argmax(1)]

    def evaluate_ranking(self, scores: Table) -> float:
        """Return the metric of the hypotheses with the highest `scores`."""
        return self.compute_from_totals(self.select_statistics(scores).sum(0))


class ErrorRate(NbestMetric):
    """In percent. The statistics are substitutions, deletions, insertions and reference length."""

    sign = 1

    def __init__(self, rescorer: NbestRescorer, by_character: bool) -> None:
        references = [split_spoken_units(u.reference or "") for u in rescorer.utterances]
        hypotheses = rescorer.hypothesis_units
        if by_character:
            references = [list("".join(units)) for units in references]
            hypotheses = [list("".join(units)) for units in hypotheses]
        message = "every reference is empty, so there is no error rate; set or omit them"
        require(any(references), message)
        is_unspaced = is_mostly_unspaced([unit for units in references for unit in units])
        self.name = "CER" if by_character or is_unspaced else "WER"
        rows = []
        for index, hypothesis in zip(rescorer.mask.nonzero()[0], hypotheses, strict=True):
            reference = references[index]
            edits = Levenshtein.editops(reference, hypothesis).as_list()
            counts = Counter(edit[0] for edit in edits)
            rows.append([counts["replace"], counts["delete"], counts["insert"], len(reference)])
        self.statistics, self._mask = rescorer.pad_values(rows), rescorer.mask

    def compute_from_totals(self, totals: Totals) -> float:
        return float(100 * totals[:3].sum() / max(totals[3], 1))

    def get_oracle_scores(self) -> Table:
        return np.where(self._mask, -self.statistics[..., :3].sum(2), -np.inf)


class Bleu(NbestMetric):
    """sacreBLEU, with the statistics of `BleuScorer`."""

    name, sign = "BLEU", -1

    def __init__(self, rescorer: NbestRescorer) -> None:
        references = [[u.reference or ""] for u in rescorer.utterances for _ in u.hypotheses]
        self.scorer = BleuScorer(references, "text", None, lowercase=False)
        texts = [text for utterance in rescorer.utterances for text in utterance.hypotheses]
        self.statistics = rescorer.pad_values(self.scorer.compute_sentence_statistics(texts))
        self._mask = rescorer.mask

    def compute_from_totals(self, totals: Totals) -> float:
        return self.scorer.compute_bleu_from_totals(totals)

    def get_oracle_scores(self) -> Table:
        """Corpus BLEU does not decompose, so this is one pass of greedy choices."""
        ranks = np.zeros(len(self._mask), int)
        totals = self.statistics[:, 0].sum(0)
        for index, (statistics, mask) in enumerate(zip(self.statistics, self._mask, strict=True)):
            candidates = totals - statistics[0] + statistics[mask]
            ranks[index] = np.argmax(list(map(self.compute_from_totals, candidates)))
            totals = candidates[ranks[index]]
        return np.eye(self._mask.shape[1])[ranks]


def build_metric(name: str, rescorer: NbestRescorer) -> NbestMetric:
    """Return the metric `name`, which is wer, cer or bleu, of the lists of `rescorer`."""
    return Bleu(rescorer) if name == "bleu" else ErrorRate(rescorer, by_character=name == "cer")
