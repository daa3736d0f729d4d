"""Compare two runs, or two settings over their seeds, sentence by sentence on the same text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnlab.data.encoded import PairedSplit, Sentences
from rnnlab.data.vocabulary import UNKNOWN_ID
from rnnlab.dynamic.networks import describe_rule
from rnnlab.errors import UserError, require
from rnnlab.evaluation.evaluator import build_bleu_scorer, generate_outputs, run_post_editing
from rnnlab.evaluation.metrics import compute_bits_per_character
from rnnlab.evaluation.significance import (
    MIN_SENTENCES,
    Comparison,
    Counts,
    Score,
    compute_perplexity_from_totals,
    run_paired_bootstrap,
)
from rnnlab.inference.oov import warn_if_many_unknown
from rnnlab.inference.split_scoring import score_split
from rnnlab.jobs.evaluation_data import EvaluationData
from rnnlab.models import LanguageModel
from rnnlab.reporting.filtering import filter_records
from rnnlab.reporting.grouping import build_leaderboards
from rnnlab.reporting.records import read_runs
from rnnlab.runs.provenance import MAX_INHERITED_OVERLAP
from rnnlab.runs.run_directory import Run
from rnnlab.runs.saved_model import SavedModel, load_dynamic, load_model
from rnnlab.system.console import log_info
from rnnlab.system.hardware import select_device


class Measurement(NamedTuple):
    metric: str
    counts: NDArray[np.float64]  # [sentences, K]
    score: Score
    reference_key: Any  # equal for runs whose scores are comparable
    bleu_tokenizer: str | None = None
    bits_per_nat: float | None = None  # per character, for a mean loss of one nat per token


class ComparisonResult(NamedTuple):
    metric: str
    sentence_count: int
    seed_counts: tuple[int, int]
    comparison: Comparison
    bits_per_character: Comparison | None = None


@dataclass(frozen=True)
class RunComparer:
    split: str = "test"
    text: Path | None = None  # in place of the split
    metric: str | None = None  # None: BLEU for a conditioned model, else perplexity
    dynamic: bool = False
    encoding: str | None = None
    device: str | None = None

    def compare_runs(
        self, a: Path, b: Path, a_where: Sequence[str] = (), b_where: Sequence[str] = ()
    ) -> ComparisonResult:
        """Compare `a` and `b`: runs, or directories in which `a_where` and `b_where` select one."""
        sides = [_find_seed_runs(a.expanduser(), a_where), _find_seed_runs(b.expanduser(), b_where)]
        measurements = list(self.iter_measurements([*sides[0], *sides[1]]))
        first, (a_counts, b_counts) = (
            measurements[0],
            stack_counts(measurements, [*map(len, sides)]),
        )
        comparison, bits = run_paired_bootstrap(a_counts, b_counts, first.score), None
        if scale := first.bits_per_nat:
            bits = run_paired_bootstrap(a_counts, b_counts, lambda sums: scale * sums[0] / sums[1])
        seed_counts = len(sides[0]), len(sides[1])
        return ComparisonResult(first.metric, len(first.counts), seed_counts, comparison, bits)

    def iter_measurements(self, runs: Sequence[Run]) -> Iterator[Measurement]:
        """Yield the statistics of each of `runs`, which must be on the same tokens."""
        yield (first := self._measure_run(runs[0], None))
        for run in runs[1:]:
            result = self._measure_run(run, first)
            require(
                result.metric == first.metric and result.reference_key == first.reference_key,
                f"{runs[0].path} and {run.path} do not compare: they have other text, "
                "tokens or vocabularies; data.vocabulary=RUN trains with another run's",
            )
            yield result._replace(reference_key=None)  # which is large

    def _measure_run(self, run: Run, first: Measurement | None) -> Measurement:
        saved = load_model(run.path, select_device(self.device))
        model, codec = _load_tuned_model(run, saved) if self.dynamic else saved.model, saved.codec
        overrides = {self.split: self.text, "encoding": self.encoding} if self.text else {}
        split = EvaluationData(saved, overrides).load_split(self.split)
        require(bool(split), f"{run.path} has no {self.split} text")
        targets = split.target_ids
        starts = Sentences.from_ids(targets).starts
        require(
            len(starts) >= MIN_SENTENCES,
            f"a comparison needs at least {MIN_SENTENCES} sentences, got {len(starts)}",
        )
        warn_if_many_unknown(split.oov_count, len(targets) - len(starts))
        if (overlap := split.overlap or 0) > MAX_INHERITED_OVERLAP:
            log_info(f"warning: {run.path} was trained on {overlap:.0%} of this text")

        outputs, log_probs = None, None
        if self.dynamic and isinstance(split, PairedSplit):
            outputs, log_probs = run_post_editing(model, codec, split)
        if (self.metric or ("bleu" if model.source_kind else "perplexity")) == "bleu":
            if not isinstance(split, PairedSplit):
                raise UserError(f"{run.path} is a language model, which has no BLEU")
            if first:  # the runs may have been trained with different BLEU tokenizers
                split = replace(split, bleu_tokenizer=first.bleu_tokenizer)
            scorer = build_bleu_scorer(codec, split)
            counts = scorer.compute_sentence_statistics(
                outputs or generate_outputs(model, codec, split)
            )
            reference_key: Any = split.references, str(scorer.bleu.get_signature())
            if not first:
                log_info(f"sacreBLEU signature: {reference_key[1]}")
            score = scorer.compute_bleu_from_totals
            return Measurement("BLEU", counts, score, reference_key, split.bleu_tokenizer)

        is_scored = (targets != UNKNOWN_ID) | model.scores_unknown
        log_probs = score_split(model, split) if log_probs is None else log_probs
        nats = -np.where(is_scored, log_probs.double().numpy(), 0)
        require(bool(np.isfinite(nats).all()), f"the perplexity of {run.path} is not finite")
        counts = np.add.reduceat(np.stack([nats, is_scored], 1), starts)
        target_words = codec.vocabulary.decode(targets.tolist())
        reference_key = target_words, set(codec.vocabulary.words), model.scores_unknown
        bits_per_nat = compute_bits_per_character(math.e, codec, split, int(is_scored.sum()))
        score = compute_perplexity_from_totals
        return Measurement("perplexity", counts, score, reference_key, None, bits_per_nat)


def stack_counts(measurements: list[Measurement], seed_counts: list[int]) -> list[Counts]:
    """Group consecutive `measurements` into systems with these `seed_counts`."""
    counts = np.stack([measurement.counts for measurement in measurements])
    return np.split(counts, np.cumsum(seed_counts)[:-1])


def _load_tuned_model(run: Run, saved: SavedModel) -> LanguageModel:
    """Return the model of `run` with its stored rule, and log that rule."""
    if (model := load_dynamic(saved.directory, saved.model.device)) is None:
        raise UserError(
            f"{run.path} has not been tuned for dynamic evaluation; if it has a network, "
            f"run: rnnlab evaluate {run.format_override('run')} adapt=dynamic"
        )
    note = "; each translation has seen the earlier references" if model.source_kind else ""
    log_info(f"{run.path} adapts with {describe_rule(model)}{note}")
    return model


def _find_seed_runs(path: Path, conditions: Sequence[str]) -> list[Run]:
    if path.is_file() or (path / "model/model.json").exists() or (path / "model.json").exists():
        message = f"{path} is one run; --where-a and --where-b select from a directory of runs"
        require(not conditions, message)
        return [Run.find(path)]
    leaderboards = build_leaderboards(filter_records(read_runs([path]), conditions))
    entries = [entry for table in leaderboards for entry in table.entries if entry.finished]
    require(bool(entries), f"no run in {path} has finished")
    require(
        len(entries) == 1,
        f"{path} contains {len(entries)} settings; pick one with --where-a or --where-b KEY=VALUE",
    )
    return [record.run for record in entries[0].finished]
