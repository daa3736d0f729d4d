"""The offline wandb client and TensorBoard, checked by reading the files that they write."""

import json
import os
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.support import read_metric_history, read_results, spawn_cli, wait_for_exit


def decode_items(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    records = defaultdict(list)
    for payload in iter_leveldb_records(file.read_bytes()):
        record = Record.FromString(payload)
        record_type = record.WhichOneof("record_type")
        records[record_type].append(getattr(record, record_type))
    return records


def iter_leveldb_records(content, block_size=32768, header_size=7):
    """Yield the records in `content`, a .wandb file: a file header, then a LevelDB log."""
    position, pending = header_size, b""
    while position + header_size <= len(content):
        if block_size - position % block_size < header_size:
            position += block_size - position % block_size
            continue
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        fragment_type = content[position + 6]
        pending += content[position + header_size : position + header_size + length]
        position += header_size + length
        if fragment_type in (1, 4):  # FULL or LAST
            yield pending
            pending = b""


@pytest.mark.slow
def test_each_seed_is_separate_wandb_run(workspace):
    # Only the missing login keeps wandb offline here. Its base URL is on loopback.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("WANDB_")}
    environment |= {
        "HOME": str(workspace.directory),
        "NETRC": str(workspace.directory / "none"),
        "WANDB_BASE_URL": "http://127.0.0.1:9",
    }
    environment["WANDB_ERROR_REPORTING"] = "false"
    overrides = [
        "logger=wandb",
        "logger.log_model=true",
        "logger.log_samples=true",
        "adapt=dynamic",
        "seed=1,2,3",
    ]
    result = wait_for_exit(
        spawn_cli(*workspace.build_arguments("sweep", *overrides), "-m", env=environment)
    )
    assert result.code == 0, result.err
    assert "wandb sync" in result.err
    run_ids = set()
    for trial, seed in enumerate((1, 2, 3)):
        run = workspace.directory / f"sweep/{trial}"
        (file,) = run.glob("wandb/offline-run-*/*.wandb")
        records, results = read_wandb_records(file), read_results(run)
        run_record = records["run"][0]
        run_ids.add(run_record.run_id)
        config = decode_items(run_record.config.update)
        assert run_record.run_group == "sweep"
        assert (config["seed"], config["model.hidden_size"]) == (seed, 16)
        history = [decode_items(row.item) for row in records["history"]]
        curve = [
            (row["trainer/global_step"], row["valid/perplexity"])
            for row in history
            if "valid/perplexity" in row
        ]
        assert curve == read_metric_history(run, "valid/perplexity")
        assert any(row.get("tokens_per_second") for row in history)
        summary = decode_items(item for record in records["summary"] for item in record.update)
        assert summary["valid/best_perplexity"] == results["valid"]["perplexity"]
        assert summary["test/dynamic_perplexity"] == results["test"]["dynamic_perplexity"]
        (table,) = run.glob("wandb/offline-run-*/files/media/table/samples*")
        assert len(json.loads(table.read_text())["data"]) == 8
        assert "model" in [artifact.type for artifact in records["artifact"]]
        assert records["exit"][0].exit_code == 0
    assert len(run_ids) == 3


@pytest.mark.slow
def test_best_trial_logs_test_metrics_to_wandb(workspace):
    arguments = workspace.build_arguments("sweep", "logger=wandb", "optimizer.adamw_lr=0.01,1e-6")
    result = wait_for_exit(spawn_cli(*arguments, "-m"))
    assert result.code == 0, result.err
    best_trial = workspace.directory / "sweep/0"
    launches = [
        read_wandb_records(file) for file in sorted(best_trial.glob("wandb/offline-run-*/*.wandb"))
    ]
    assert {records["run"][0].run_id for records in launches} == {
        read_results(best_trial)["wandb_id"]
    }
    summary = decode_items(item for record in launches[-1]["summary"] for item in record.update)
    assert summary["test/perplexity"] == read_results(best_trial)["test"]["perplexity"]
    assert sum("valid/perplexity" in decode_items(row.item) for row in launches[0]["history"]) == 2


def test_tensorboard_events_match_metrics(workspace):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = workspace.train("run", "logger=tensorboard")
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    curve = {event.step: event.value for event in events.Scalars("valid/perplexity")}
    assert curve == pytest.approx(dict(read_metric_history(run, "valid/perplexity")))
    assert events.Scalars("test/perplexity")[0].value == pytest.approx(
        read_results(run)["test"]["perplexity"]
    )


@pytest.mark.slow
def test_default_run_opens_no_connection_and_prints_only_expected_lines(workspace):
    script = (
        "import sys; from rnnlab.cli.main import main;"
        "events = ('socket.connect', 'socket.getaddrinfo', 'socket.sendto');"
        "sys.addaudithook(lambda event, _: event in events and sys.exit(event)); main();"
        "assert 'wandb' not in sys.modules"
    )
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("WANDB_", "HF_HUB"))
    }
    command = [sys.executable, "-c", script, *workspace.build_arguments("run", "adapt=dynamic")]
    process = subprocess.run(
        command, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL
    )
    assert process.returncode == 0, process.stderr
    expected = ("tokens (train", "parameters", "validation perplexity", "dynamic stage", " left")
    log_lines = [line for line in process.stderr.splitlines() if line.strip()]
    assert [line for line in log_lines if not any(phrase in line for phrase in expected)] == []
    first_words = [line.split()[0] for line in process.stdout.splitlines() if line]
    assert first_words == ["tokens", "valid", "test", "Context:", "Dynamic", "Run", "Try"]


@pytest.mark.parametrize(
    ("commands", "login_host", "expected"),
    [
        ([], None, "offline"),
        ([], "the default host", "online"),
        ([], "api.wandb.ai", "online"),
        ([], "127.0.0.1:9", "online"),
        (["offline"], "127.0.0.1:9", "offline"),
        (["disabled"], "127.0.0.1:9", "disabled"),
    ],
)
def test_wandb_settings_determine_mode(workspace, monkeypatch, commands, login_host, expected):
    """`resolve_mode` only reads local settings and sends no request."""
    import wandb

    from rnnlab.training.loggers import WeightsAndBiases

    for name in [name for name in os.environ if name.startswith("WANDB_") and "ERROR" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(workspace.directory))
    monkeypatch.setenv("NETRC", str(workspace.directory / "netrc"))
    if login_host == "the default host":
        login_host = wandb.Settings().base_url.removeprefix("https://")
    elif login_host == "127.0.0.1:9":
        workspace.write(".config/wandb/settings", f"[default]\nbase_url = http://{login_host}\n")
    if login_host:
        workspace.write("netrc", f"machine {login_host}\n  login user\n  password {'0' * 40}\n")
    for command in commands:
        subprocess.run([sys.executable, "-m", "wandb", command], check=True, capture_output=True)
    assert WeightsAndBiases().resolve_mode() == expected


@pytest.mark.slow
@pytest.mark.parametrize(("overrides", "expected"), [([], "lab"), (["logger.project=own"], "own")])
def test_wandb_variables_apply_unless_overridden(workspace, overrides, expected):
    variables = {"WANDB_PROJECT": "lab", "WANDB_NAME": "trigram", "WANDB_RUN_GROUP": "baselines"}
    arguments = workspace.build_arguments("run", "logger=wandb", "model=ngram", *overrides)
    result = wait_for_exit(spawn_cli(*arguments, env=os.environ | variables))
    assert result.code == 0, result.err
    (file,) = workspace.directory.glob("run/wandb/offline-run-*/*.wandb")
    record = read_wandb_records(file)["run"][0]
    assert (record.project, record.display_name) == (expected, "trigram")
    assert record.run_group == "baselines"
    assert decode_items(record.config.update)["logger.project"] == expected


def test_corpus_text_is_not_logged_to_wandb(workspace):
    corpus_path = workspace.write("private.txt", "the secret is marmalade\n" * 200)
    run = workspace.train("run", "logger=wandb", "model=ngram", f"data.path={corpus_path}")
    files = [file for file in run.glob("wandb/**/*") if file.is_file()]
    assert any(file.suffix == ".wandb" for file in files)
    assert [file for file in files if b"marmalade" in file.read_bytes()] == []
