"""`rnnlab rescore`"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rnnlab
from rnnlab.cli.flags import (
    add_model_and_output,
    add_option,
    add_repeatable,
    parse_float_list,
    refuse_flags,
)
from rnnlab.errors import require
from rnnlab.system.console import log_info, print_json, sanitize_text

if TYPE_CHECKING:
    from rnnlab.evaluation.nbest_metrics import NbestMetric
    from rnnlab.inference.nbest import Utterance
    from rnnlab.inference.rescoring import NbestRescorer, RescoringWeights

_PER_MODEL_FLAGS = {
    "lm_weight": "of each model's log-probability (default 0.3, divided among the models)",
    "unknown_penalty": "nats per OOV word, for each model (default ln vocabulary size)",
}


def add_arguments(parser: ArgumentParser) -> None:
    add_model_and_output(parser)
    summary = "n-best lists: JSON Lines, or the format of Kaldi, ESPnet or Moses"
    parser.add_argument("nbest", type=Path, metavar="NBEST", help=summary)
    add_repeatable(parser, "--lm", "RUN", "another model, with its own weight", type=Path)
    add_option(parser, "--tune", Path, "fit the weights on these lists, which need references")
    summary = "what is tuned and reported (default wer)"
    parser.add_argument("--metric", choices=("wer", "cer", "bleu"), help=summary)
    for prefix, lists in (("--", "NBEST"), ("--tune-", "--tune")):
        add_repeatable(parser, f"{prefix}costs", "FILE", f"Kaldi costs for {lists}", type=Path)
        add_option(parser, f"{prefix}refs", Path, f"references for {lists}: utterance id, words")
    for name, summary in _PER_MODEL_FLAGS.items():
        parser.add_argument(_to_flag(name), type=parse_float_list, metavar="X[,X]", help=summary)
    add_option(parser, "--acoustic-scale", float, "of Kaldi's acoustic costs (default 1/12)")
    add_option(parser, "--word-bonus", float, "word insertion bonus (default 0)")


def run_command(options: Namespace) -> None:
    from rnnlab.evaluation.nbest_metrics import build_metric
    from rnnlab.inference.rescoring import NbestRescorer, score_hypotheses

    paths = [options.run, *(options.lm or ())]
    provided = _get_provided_weights(options, len(paths))
    utterances, dev = _read_lists(options)
    predictors = [rnnlab.load(path, device=options.device) for path in paths]

    def build_rescorer(lists: list["Utterance"]) -> NbestRescorer:
        return NbestRescorer(lists, [score_hypotheses(model, lists) for model in predictors])

    tuned = _tune_weights(build_rescorer(dev), options) if dev else None
    rescorer = build_rescorer(utterances)
    weights = tuned or rescorer.default_weights._replace(**provided)
    if rescorer.acoustic is not None and not tuned:
        log_info(
            f"acoustic costs are multiplied by {weights.acoustic_scale:.3g} (--acoustic-scale)"
        )
    metric = build_metric(options.metric, rescorer) if _has_references(utterances) else None
    for best in rescorer.select_best_hypotheses(weights):
        if options.json:
            print_json(best._asdict())
        else:
            print(sanitize_text(f"{best.id} {best.text}"))
    sys.stdout.flush()
    if metric:
        _log_gain(rescorer, metric, weights)
        _log_metrics(options.nbest, rescorer, metric, weights)
    elif any(utterance.reference is not None for utterance in utterances):
        log_info("no error rate: some utterances have no reference")


def _to_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _has_references(utterances: list["Utterance"]) -> bool:
    return all(utterance.reference is not None for utterance in utterances)


def _get_provided_weights(options: Namespace, model_count: int) -> dict[str, Any]:
    from rnnlab.inference.rescoring import RescoringWeights

    values = {name: getattr(options, name) for name in RescoringWeights._fields}
    provided = {name: value for name, value in values.items() if value is not None}
    require(not (provided and options.tune), "--tune fits the weights, so none can be set with it")
    for name in provided.keys() & _PER_MODEL_FLAGS:
        message = f"{_to_flag(name)} needs a value for each of the {model_count} models"
        require(len(provided[name]) == model_count, f"{message}, got {len(provided[name])}")
        provided[name] = tuple(provided[name])
    return provided


def _read_lists(options: Namespace) -> tuple[list["Utterance"], list["Utterance"]]:
    """Return the lists to rescore and those of --tune, after checking the flags against them."""
    from rnnlab.inference.nbest import read_nbest_lists

    encoding = options.encoding
    if not options.tune:
        refuse_flags(options, ("tune_costs", "tune_refs"), "needs --tune")
    utterances = read_nbest_lists(options.nbest, options.costs or (), options.refs, encoding)
    if not (has_acoustic := utterances[0].acoustic is not None):
        reason = "needs two --costs files, the acoustic one named like ac_cost"
        refuse_flags(options, ["acoustic_scale"], reason)
    if not options.tune:
        if not _has_references(utterances):
            refuse_flags(options, ["metric"], "needs --tune, or a reference for each list")
        return utterances, []
    dev = read_nbest_lists(options.tune, options.tune_costs or (), options.tune_refs, encoding)
    require(_has_references(dev), f"--tune {options.tune} lacks references")
    message = "only one of --costs and --tune-costs has acoustic costs; name both like ac_cost"
    require((dev[0].acoustic is not None) == has_acoustic, message)
    return utterances, dev


def _tune_weights(rescorer: "NbestRescorer", options: Namespace) -> "RescoringWeights":
    import numpy as np

    from rnnlab.evaluation.nbest_metrics import build_metric
    from rnnlab.evaluation.nbest_tuning import tune_weights

    metric = build_metric(options.metric, rescorer)
    weights = tune_weights(rescorer, metric)
    flags = [
        f"{_to_flag(name)}={','.join(f'{number:.10g}' for number in np.atleast_1d(value))}"
        for name, value in weights._asdict().items()
        if rescorer.acoustic is not None or name != "acoustic_scale"
    ]
    log_info(f"tuned on {options.tune}: {' '.join(flags)}")
    _log_metrics(options.tune, rescorer, metric, weights)
    return weights


def _log_gain(
    rescorer: "NbestRescorer", metric: "NbestMetric", weights: "RescoringWeights"
) -> None:
    from rnnlab.evaluation.nbest_metrics import Bleu
    from rnnlab.evaluation.significance import MIN_SENTENCES, run_paired_bootstrap

    rankings = rescorer.compute_first_pass(weights), rescorer.compute_totals(weights)
    before, after = map(metric.select_statistics, rankings)
    if isinstance(metric, Bleu):
        log_info(f"sacreBLEU signature: {metric.scorer.bleu.get_signature()}")
    else:
        template = "{}: {:,.0f} substitutions, {:,.0f} deletions, {:,.0f} insertions"
        log_info(template.format("first pass", *before.sum(0)))
        log_info(template.format("rescored", *after.sum(0)))
    if len(before) >= MIN_SENTENCES:
        first, second = (before[None], after[None])[:: metric.sign]  # so that a gain is positive
        result = run_paired_bootstrap(first, second, metric.compute_from_totals)
        gain = f"{result.difference:.2f} points, 95% interval {result.low:.2f} to {result.high:.2f}"
        log_info(f"gain {gain}, p = {result.p:.2g} (paired bootstrap over utterances)")


def _log_metrics(
    path: Path, rescorer: "NbestRescorer", metric: "NbestMetric", weights: "RescoringWeights"
) -> None:
    rankings = {
        "first pass": rescorer.compute_first_pass(weights),
        "rescored": rescorer.compute_totals(weights),
        "oracle": metric.get_oracle_scores(),
    }
    values = (f"{name} {metric.evaluate_ranking(scores):.2f}" for name, scores in rankings.items())
    log_info(f"{metric.name} on {path}: {', '.join(values)}")
