import csv
import datetime
import io
import re
import subprocess
from xml.etree import ElementTree

import pytest

from rnnlab.inference.outputs import Alignment
from rnnlab.reporting.curves import compute_mean_curve
from rnnlab.reporting.grouping import build_leaderboards
from rnnlab.reporting.plots import plot_alignments
from rnnlab.reporting.records import read_runs
from rnnlab.reporting.summary import format_results_table
from rnnlab.runs.run_directory import Run
from tests.support import (
    read_metric_history,
    read_results,
    run_cli,
    spawn_cli,
    wait_for_exit,
    wait_until,
)

HTML_INJECTION = (
    "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">|*"
)


def write_fake_run(path, valid, seed=0, vocab_size=100, status="finished", **model):
    run = Run(path)
    run.write_config({"seed": seed, "model": model, "data": {"corpus": "ptb"}})
    metrics = valid and {"tokens": 200, "oov": 10, "perplexity": valid, "dynamic_perplexity": None}
    test = valid and metrics | {"perplexity": valid - 5, "dynamic_perplexity": valid - 15}
    run.update_results(
        status=status,
        vocab_size=vocab_size,
        valid=metrics,
        test=test,
        parameters=1000 + seed,
        train_seconds=9,
    )
    rows = "".join(f"{step},1,{step / 10},{900 / step},{950 / step}\n" for step in range(1, 9))
    run.metrics_file.write_text(
        f"step,epoch,seconds,train/perplexity,valid/perplexity\n{rows}9,1,0.9,inf,\n10,1,"
    )
    return run


def write_mixed_runs(directory):
    """Write runs with default names: two n-grams, and LSTMs of which some are unfinished."""
    lstm = {"family": "recurrent", "cell": "lstm"}
    specifications = [
        (140, "finished", 0, {"family": "ngram", "order": 5, "prune": None}),
        (150, "finished", 0, {"family": "ngram", "order": 3, "prune": None}),
        (99, "finished", 0, lstm | {"dropout": 0.1}),
        (101, "finished", 1, lstm | {"dropout": 0.1}),
        (105, "finished", 0, lstm | {"dropout": 0.2}),
        (110, "finished", 0, lstm | {"dropout": 0.4}),
        (None, "pruned", 0, lstm | {"dropout": 0.6}),
        (None, "diverged", 0, lstm | {"dropout": 0.8}),
        (120, "finished", 0, lstm | {"dropout": 0.5}),
    ]
    for index, (valid, status, seed, model) in enumerate(specifications):
        path, is_ngram = directory / f"2027-01-05_10-00-{index:02}_run", "order" in model
        run = write_fake_run(path, valid, seed, status=status, **model)
        defaults = {"optimizer": {"name": "muon"}, "adapt": {"name": "dynamic"}}
        run.write_config(run.config | defaults | {"trainer": {"max_epochs": 3 if is_ngram else 8}})
        results = run.results | {"family": model["family"]}
        for split in ("valid", "test") if valid else ():
            metrics = results[split]
            metrics["dynamic_perplexity"] = None if is_ngram else metrics["perplexity"] - 20
            if model.get("dropout") == 0.5:  # on a prefix, where it would win
                metrics |= {"dynamic_perplexity": 9, "adapted_tokens": 100}
                metrics["comparable_perplexity"] = 11
        run.update_results(**results)
        rows = [
            f"{step},1,{step / 10},{0.9 * value},{value}\n"
            for step in range(1, 9)
            for value in [1e6**step if status == "diverged" else (valid or 200) * (1 + 9 / step**3)]
        ]
        header = "step,epoch,seconds,train/perplexity,valid/perplexity\n"
        run.metrics_file.write_text(header + (f"1,1,1,,{valid}\n" if is_ngram else "".join(rows)))
    return directory


@pytest.fixture
def runs(workspace):
    write_fake_run(workspace.directory / "runs/a", 100, seed=0, size=10, note=HTML_INJECTION)
    write_fake_run(workspace.directory / "runs/b", 110, seed=1, size=10, note=HTML_INJECTION)
    write_fake_run(workspace.directory / "runs/c", 99, size=9, note="=1+1")
    write_fake_run(workspace.directory / "runs/running", None, status="running", size=300)
    write_fake_run(
        workspace.directory / "runs/diverged", None, status="diverged", size=40
    ).update_results(error=HTML_INJECTION)
    write_fake_run(workspace.directory / "runs/wide", 20, vocab_size=10_000, size=10)
    workspace.write("runs/corrupt/results.json", "{")
    return "runs"


def test_report_aggregates_seeds_and_separates_vocabularies(runs):
    small, _, large, failures = run_cli("report", runs).out.split("\n\n")
    assert small.startswith("ptb, vocabulary of 100, validation OOV rate 5.0%")
    assert [line.split()[0] for line in small.splitlines()[2:-1]] == [
        "runs/c",
        "runs/a",
        "runs/running",
        "runs/diverged",
    ]
    assert "105.00 ± 7.07" in small
    assert "vocabulary of 10,000" in large
    assert "runs/corrupt unreadable" in failures


def test_csv_and_markdown_escape_user_text(runs):
    best, second, *_ = csv.DictReader(io.StringIO(run_cli("report", runs, "--csv").out))
    assert (best["model.note"], best["valid"], second["runs"]) == ("'=1+1", "99.0", "2")
    assert run_cli("report", runs, "--json").json_rows[0]["model.note"] == "=1+1"
    markdown = run_cli("report", runs, "--markdown").out
    assert "<script>" not in markdown
    assert "\\|\\*" in markdown


def test_report_reads_trained_runs_and_rejects_missing_path(trained_runs):
    rows = run_cli("report", *trained_runs.values(), "--json").json_rows
    assert sorted(row["context"] for row in rows) == ["sentence", "stream"]
    run_cli("report", "nowhere").assert_error("no run in nowhere")


def test_same_seed_rerun_is_not_counted_as_replicate(workspace):
    for name in ("a", "rerun"):
        write_fake_run(workspace.directory / f"runs/{name}", 50, seed=0)
    (row,) = run_cli("report", "runs", "--json").json_rows
    assert (row["runs"], row["seeds"], row["valid_std"]) == (1, 1, None)
    assert "±" not in run_cli("report", "runs").out
    write_fake_run(workspace.directory / "runs/b", 52, 1).update_results(test=None)
    table = run_cli("report", "runs").out
    assert all(
        expected in table for expected in ("51.00 ± 1.41", "45.00 (1)", "standard deviation")
    )
    rows = run_cli("report", "runs", "--each-seed", "--json").json_rows
    assert [(row["seed"], row["valid"]) for row in rows] == [(0, 50), (1, 52)]


def test_entry_with_diverged_seed_ranks_last(workspace):
    write_fake_run(workspace.directory / "runs/unstable0", 50, 0, size=1)
    write_fake_run(workspace.directory / "runs/unstable1", None, 1, status="diverged", size=1)
    write_fake_run(workspace.directory / "runs/stable", 60, 0, size=2)
    assert [row["run"] for row in run_cli("report", "runs", "--json").json_rows] == [
        "runs/stable",
        "runs/unstable0",
    ]


@pytest.mark.slow
def test_capped_stage_shows_comparable_static_perplexity(workspace):
    run = workspace.train("run", "adapt=dynamic", "adapt.max_tokens=40")
    metrics = read_results(run)["test"]
    (row,) = run_cli("report", run, "--json").json_rows
    assert metrics["comparable_perplexity"] != pytest.approx(metrics["perplexity"], rel=1e-3)
    assert (row["test_dynamic_tokens"], row["test_dynamic_static"]) == (
        40,
        metrics["comparable_perplexity"],
    )
    assert (
        row["test_dynamic_gain"]
        == 1 - metrics["dynamic_perplexity"] / metrics["comparable_perplexity"]
    )
    for flags in ([], ["--latex"], ["--markdown"], ["--columns", "test,test_dynamic"]):
        table = run_cli("report", run, *flags).out.lower()
        assert f"{metrics['comparable_perplexity']:.2f}" in table
        assert "adapted tokens" in table


@pytest.mark.slow
def test_report_includes_later_evaluations_of_run_splits(workspace):
    run = workspace.train("run")
    stored = read_results(run)
    run_cli("report", run, "--by", "dynamic").assert_error("no dynamic validation", "adapt.splits")
    dynamic = workspace.evaluate(run, "adapt=dynamic", "adapt.splits=[valid,test]")
    cache = workspace.evaluate(run, "adapt=cache", "adapt.max_tokens=60")
    workspace.evaluate(run, "adapt=dynamic", "adapt.max_tokens=30")  # fewer tokens
    workspace.evaluate(run, "adapt=cache", f"data.test={workspace.corpus}")  # different text
    (row,) = run_cli("report", run, "--by", "dynamic", "--json").json_rows
    assert (row["test_dynamic"], row["test_dynamic_tokens"]) == (
        dynamic["test"]["dynamic_perplexity"],
        None,
    )
    assert (row["test_cache"], row["test_cache_tokens"]) == (cache["test"]["cache_perplexity"], 60)
    assert read_results(run) == stored
    assert run_cli("train", f"resume={run}", "trainer.max_epochs=3").code == 0
    assert run_cli("report", run, "--json").json_rows[0]["test_cache"] is None


@pytest.mark.slow
def test_running_run_shows_progress_and_killed_run_is_dead(workspace):
    process = spawn_cli(
        *workspace.build_arguments("run", "trainer.max_epochs=5000", "trainer.log_every_n_steps=5")
    )
    wait_until(lambda: len(read_metric_history(workspace.directory / "run", "lr")) > 3, process)
    (row,) = run_cli("report", "run", "--json").json_rows
    process.kill()
    log = wait_for_exit(process).err
    assert row["status"] == "running"
    assert re.fullmatch(
        r"step \d+/[\d,]+, perplexity [\d.]+, [\d.]+ (s|min|h) left", row["progress"]
    )
    assert "\r" not in log
    assert run_cli("report", "run", "--json").json_rows[0]["status"] == "dead"
    assert "resume=run" in run_cli("report", "run").out


def test_training_log_shows_totals_and_remaining_time(workspace):
    log = workspace.try_train("run").err
    assert re.search(r"epoch 1/2, step \d+/\d+: validation perplexity .* s left\n", log)
    today = datetime.date.today().isoformat()
    assert run_cli("report", "run", "--json").json_rows[0]["started"].startswith(today)


def test_corrupt_metrics_file_flags_only_its_run(runs, workspace):
    first, second = (workspace.directory / f"runs/{name}/metrics.csv" for name in "ac")
    first.write_text(first.read_text(), "utf-8-sig")
    second.write_bytes(second.read_bytes().replace(b"3,1,0.3", b"3,1,\xff"))
    result = run_cli("report", runs, "--html", "page.html", "--plot", "curves.svg")
    assert (result.code, "runs/a:" in result.out) == (0, False)
    assert "runs/c: line 4 of metrics.csv" in result.out


def test_where_filters_runs_and_columns_selects_columns(runs):
    def filter_runs(*conditions):
        flags = [flag for condition in conditions for flag in ("--where", condition)]
        return sorted(row["run"][5:] for row in run_cli("report", runs, *flags, "--json").json_rows)

    assert filter_runs("model.size=9,4e1") == ["c", "diverged"]
    assert filter_runs("model.size=10", "seed!=0") == ["b"]
    assert filter_runs("status=running") == ["running"]
    run_cli("report", runs, "--where", "model.sise=9").assert_error("did you mean model.size")
    run_cli("report", runs, "--where", "model.size=7").assert_error("no run is left")
    output = run_cli("report", "runs/c", "--columns", "model.size,test dynamic", "--csv").out
    assert output == "model.size,test_dynamic,test_dynamic_std,test_dynamic_seeds\n9,84.0,,1\n"
    run_cli("report", runs, "--columns", "tset").assert_error("tset", "test_dynamic")


def test_table_wraps_to_terminal_width_and_keeps_all_metrics(runs, monkeypatch):
    wide = run_cli("report", "runs/a", "runs/b", "runs/c").out
    monkeypatch.setenv("COLUMNS", "60")
    narrow = run_cli("report", "runs/a", "runs/b", "runs/c").out
    assert max(len(line) for line in narrow.splitlines() if "runs/" in line) <= 60
    assert re.findall(r"\d+\.\d+", wide)
    assert set(re.findall(r"\d+\.\d+", wide)) == set(re.findall(r"\d+\.\d+", narrow))


def test_plot_has_legend_and_std_band(runs, workspace):
    file = workspace.directory / "runs/b/metrics.csv"
    file.write_text(file.read_text().replace("950.0", "970.0"))
    entry = build_leaderboards(
        read_runs([workspace.directory / "runs/a", workspace.directory / "runs/b"])
    )[0].entries[0]
    curve = compute_mean_curve(entry, "valid/perplexity")
    assert (curve.means[0], curve.stds[:2]) == (960, [pytest.approx(200**0.5), 0])
    for _ in range(2):  # the second replaces the first
        assert run_cli("report", runs, "--plot", "a.svg", "--against", "seconds").code == 0
    svg = (workspace.directory / "a.svg").read_text()
    assert all(expected in svg for expected in ("size=9", "s.d. over seeds", "PolyCollection"))
    assert run_cli("report", runs, "--plot", "a.pdf").code == 0
    assert b"Type3" not in (workspace.directory / "a.pdf").read_bytes()


@pytest.mark.slow
def test_latex_compiles_and_escapes_user_text(workspace, translator, trained_runs):
    special_texts = [r"[a]_b & 50% #1 $x^2$ ~{c} \input{nothing} <d|e>", "*two--dashes\n\nand é"]
    for index, note in enumerate(special_texts):
        for seed in (0, 1):
            write_fake_run(
                workspace.directory / f"runs/{index}{seed}", 50 + index + seed, seed, note=note
            )
    tables = run_cli("report", "runs", translator, *trained_runs.values(), "--latex").out
    assert "runs/" not in tables
    packages = r"\usepackage{booktabs,graphicx}"
    workspace.write(
        "paper.tex",
        rf"\documentclass{{article}}{packages}\begin{{document}}{tables}\end{{document}}",
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"],
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert process.returncode == 0, process.stdout
    assert "Overfull" not in process.stdout
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], text=True)
    assert all(
        expected in text
        for expected in (
            "& 50% #1 $x",
            "\\input{nothing} <d|e>",
            "two--dashes",
            "50.50 ± 0.71",
            "BLEU",
        )
    )


def test_help_and_version_print_expected_text():
    assert re.fullmatch(r"rnnlab \d+\.\d+\.\d+\n", run_cli("--version").out)
    text = run_cli("train", "model=gru", "--help").out
    assert all(
        expected in text for expected in ("examples:", "awd_lstm", "transformer", "ptb_sprint")
    )
    assert "cache_dynamic" in run_cli("evaluate", "-h").out


@pytest.mark.parametrize(
    ("tokenizer", "unit"),
    [("word", "words"), ("char", "characters"), ("bpe", "subwords"), ("custom", "tokens")],
)
def test_summary_names_vocabulary_unit_of_tokenizer(tokenizer, unit):
    metrics = {"tokens": 200, "oov": 10, "perplexity": 50.0, "known_perplexity": 60.0}
    results = {"valid": metrics, "test": None, "context": "stream", "vocab_size": 10_000}
    table = format_results_table(results | {"tokenizer": tokenizer})
    assert f"Context: stream. Vocabulary: 10,000 {unit}." in table
    assert "perplexity without OOV" in table


def test_control_characters_leave_svg_valid(workspace):
    for name in ("a", "b"):
        write_fake_run(workspace.directory / "runs" / name, 100, note=f"{name}\x1b[0m")
    assert run_cli("report", "runs", "--plot", "curves.svg").code == 0
    alignment = Alignment(["a\x1b[0m"], ["a\x08\uffff"], [(0, 0)], [[1.0]])
    plot_alignments([alignment], workspace.directory / "alignments.svg")
    for file in (workspace.directory / "curves.svg", workspace.directory / "alignments.svg"):
        ElementTree.parse(file)
        assert "a\ufffd[0m" in file.read_text()


def test_dynamic_bleu_is_labelled_and_names_its_rule(workspace):
    run = write_fake_run(workspace.directory / "run", 100)
    test = run.results["test"] | {"bleu": 28.13, "dynamic_bleu": 34.49, "cider": None}
    rule = "rms on all layers, lr 7.2e-05, uniform decay, segment sentence"
    run.update_results(test=test, context="sentence", adaptation={"rule": rule})
    for output in (format_results_table(run.results), run_cli("report", "run").out):
        for expected in ("dynamic BLEU", "34.49", "references of earlier", "rms on all layers"):
            assert expected in output
    (row,) = run_cli("report", "run", "--json").json_rows
    assert (row["test_dynamic_bleu"], row["dynamic_rule"]) == (34.49, "rms on all layers")


def test_rerun_with_another_result_is_listed(workspace):
    for day, (name, valid) in enumerate({"better": 90, "same": 100, "latest": 100}.items(), 1):
        run = write_fake_run(workspace.directory / "runs" / name, valid)
        run.update_results(started=f"2020-01-0{day}T00:00:00+00:00")
    output = run_cli("report", "runs").out
    assert "runs/better is not shown: runs/latest has the same settings and seed" in output
    assert "runs/same" not in output


def test_run_shows_only_settings_that_applied(workspace):
    runs = write_mixed_runs(workspace.directory / "runs")
    rows = run_cli(
        "report", runs, "--json", "--columns", "model.order,trainer.max_epochs"
    ).json_rows
    assert {tuple(row.values()) for row in rows} == {(None, "8"), ("3", None), ("5", None)}
    assert len(run_cli("report", runs, "--json", "--where", "model=ngram").json_rows) == 2
    run_cli("report", runs, "--where", "max_epochs=3").assert_error("no run is left")
    run_cli("report", runs, "--where", "name=muon").assert_error("optimizer.name or adapt.name")


def test_stage_on_fewer_tokens_is_ranked_apart(workspace):
    output = run_cli(
        "report", write_mixed_runs(workspace.directory / "runs"), "--by", "dynamic"
    ).out
    whole, capped = output.split("\n\n")
    assert ("9.00" in whole, "9.00" in capped) == (False, True)
    assert "ranked on the first 100 validation tokens" in capped
    assert "An n-gram does not adapt" in whole


def test_corpora_with_one_file_name_have_distinct_titles(workspace):
    for index, path in enumerate(
        ["/private/en/train.txt", "/private/fr/train.txt", "/private/fr/train.txt"]
    ):
        run = write_fake_run(workspace.directory / f"runs/{index}", 100)
        run.write_config(run.config | {"data": {"corpus": "text", "train": [path]}})
        run.update_results(data_fingerprint=str(index))
    titles = re.findall(r"^(.*), vocabulary", run_cli("report", "runs").out, re.MULTILINE)
    assert titles == ["en/train.txt", "fr/train.txt (table 2)", "fr/train.txt (table 3)"]


def test_dashboard_omits_private_paths_and_logger_options(workspace):
    for size in (1, 2):
        run = write_fake_run(workspace.directory / f"runs/{size}", 100, size=size)
        private = {"run_dir": "/hidden-a/run", "logger": {"api_key": "hidden-b"}}
        run.write_config(run.config | private | {"data": {"train": ["/hidden-c/book.txt"]}})
    assert run_cli("report", "runs", "--html", "page.html").code == 0
    page = (workspace.directory / "page.html").read_text()
    assert (re.findall(r"hidden-[abc]\b", page), "book.txt" in page) == ([], True)
