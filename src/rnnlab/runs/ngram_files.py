"""The inputs and the output of `merge`, `prune` and `export --arpa`: ARPA files or runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rnnlab.data.codec import Codec
from rnnlab.data.vocabulary import Vocabulary
from rnnlab.errors import UserError, require
from rnnlab.models import LanguageModel, Mixture, NgramLM
from rnnlab.models.mixture import Reindexed
from rnnlab.models.ngram.arpa_writer import ARPA_SIGNATURE, count_arpa_ngrams, write_arpa
from rnnlab.models.ngram.merging import NgramInterpolator
from rnnlab.runs.provenance import Provenance, load_provenance
from rnnlab.runs.run_directory import Run, create_run_atomically
from rnnlab.runs.saved_model import get_model_metadata, load_model, save_model
from rnnlab.system.console import log_info
from rnnlab.system.files import check_output_path, get_uncompressed_suffix, is_arpa_name, is_stream


class NgramSource(NamedTuple):
    path: Path
    model: NgramLM
    codec: Codec


def load_ngram_model(path: Path) -> NgramSource:
    """Load the ARPA file or the run at `path`. A mixture of n-grams is merged into one model."""
    model, codec, _ = load_model(path)
    ngram_model, vocabulary = _convert_to_ngram(model, codec.vocabulary, path)
    return NgramSource(path, ngram_model, replace(codec, vocabulary=vocabulary))


def _convert_to_ngram(
    model: LanguageModel, vocabulary: Vocabulary, path: Path
) -> tuple[NgramLM, Vocabulary]:
    if isinstance(model, Reindexed):
        words = vocabulary.decode(model.inner_ids.argsort().tolist())
        return _convert_to_ngram(model.model, Vocabulary(words), path)
    if isinstance(model, Mixture):
        members = [_convert_to_ngram(member, vocabulary, path) for member in model.get_submodels()]
        interpolator = NgramInterpolator(*zip(*members, strict=True))
        return interpolator.merge_models(model.weights), interpolator.vocabulary
    if not isinstance(model, NgramLM):
        raise UserError(f"{path} has a {model.family} model; a back-off model holds n-grams only")
    return model, vocabulary


def unite_codecs(sources: Sequence[NgramSource], vocabulary: Vocabulary) -> Codec:
    """Return the codec of the merged `sources`: the first run's, with the joint `vocabulary`."""
    paths_by_case = {
        source.codec.case: source.path for source in sources if _has_cased_word(source)
    }
    if {"lower", "upper"} <= paths_by_case.keys():
        raise UserError(
            f"{paths_by_case['upper']} is in upper case and {paths_by_case['lower']} in lower "
            "case, so they share no word; convert the text of one, and estimate it again"
        )
    # An ARPA file records no tokenizer.
    first = next((source for source in sources if source.path.is_dir()), sources[0])
    for source in sources:
        message = f"{first.path} and {source.path} have different tokenizers"
        require(_has_same_units(first.codec, source), f"{message}; see data.vocabulary=RUN")
    cases = set(paths_by_case) or {first.codec.case}
    case = cases.pop() if len(cases) == 1 else None
    return replace(first.codec, vocabulary=vocabulary, case=case, word_list=None)


def _has_cased_word(source: NgramSource) -> bool:
    return any(word.lower() != word.upper() for word in source.codec.vocabulary.words[2:])


def _has_same_units(codec: Codec, source: NgramSource) -> bool:
    tokenizer, other = codec.tokenizer, source.codec.tokenizer
    if not (tokenizer.is_subword or other.is_subword):
        return True
    if source.path.is_dir():
        return type(tokenizer) is type(other) and tokenizer.definition() == other.definition()
    words = source.codec.vocabulary.words
    return 2 * len(codec.vocabulary.ids.keys() & words) > len(words)


def is_arpa_output(path: Path) -> bool:
    """Return whether `path` names an ARPA file rather than a run directory."""
    is_compressed = get_uncompressed_suffix(path) != path.suffix.lower()
    return is_arpa_name(path) or is_compressed or is_stream(path)


def check_ngram_output(path: Path, inputs: Sequence[Path]) -> None:
    """Raise UserError if writing a model to `path` would overwrite an input or other work."""
    is_input = path.resolve() in [source.resolve() for source in inputs]
    require(not is_input, f"{path} is an input; choose another output")
    if is_arpa_output(path):
        check_output_path(path, ARPA_SIGNATURE)
    else:
        require(not path.is_file(), f"{path} is a file; name a new directory or an .arpa file")
        Run(path).check_no_existing_run()


def write_ngram_model(model: NgramLM, codec: Codec, path: Path, parents: Sequence[Path]) -> None:
    """Write `model` as an ARPA file, or as a run that records the training text of `parents`."""
    if is_arpa_output(path):
        write_arpa(model, codec.vocabulary, path)
    else:
        provenances = [load_provenance(Run.find(parent)) for parent in parents]
        # A pruned model has its parent's token ids, so it can use the same held-out splits.
        provenance = provenances[0] if len(parents) == 1 else Provenance().inherit(provenances)
        with create_run_atomically(Run(path)) as run:
            save_model(model, codec, run.model)
            provenance.write(run)
            run.update_results(**get_model_metadata(model, codec) | {"status": "finished"})
    log_ngram_counts(model, path)


def log_ngram_counts(model: NgramLM, path: Path) -> None:
    """Log the size of `model`, which was written to `path`, as an ARPA header counts it."""
    counts = count_arpa_ngrams(model)
    by_order = " + ".join(f"{count:,}" for count in counts)
    log_info(f"wrote {sum(counts):,} n-grams to {path}: {by_order} by order")
