"""A sweep from start to end: its directory, its trials, their tests and the leaderboard."""

import json
import shlex
import signal
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from filelock import Timeout
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from rnnlab.config.validation import ConfigSection
from rnnlab.errors import Interrupted, UserError, require
from rnnlab.jobs.overrides import get_override_key
from rnnlab.jobs.sweeps.checking import check_trials
from rnnlab.jobs.sweeps.definition import (
    SWEEP_FILE,
    TIMEOUT_RESULTS,
    SweepSettings,
    get_sweep_family,
    is_same_sweep,
)
from rnnlab.jobs.sweeps.launching import Job, launch_in_subprocesses, launch_with_hydra
from rnnlab.jobs.sweeps.trials import Grid, Search, Trial, Trials
from rnnlab.reporting.grouping import build_leaderboards
from rnnlab.reporting.leaderboard import LeaderboardEntry
from rnnlab.reporting.records import RunRecord, get_objective_value, read_runs, to_loss
from rnnlab.reporting.tables import format_terminal_report
from rnnlab.runs.run_directory import (
    RUNS_DIRECTORY,
    Run,
    create_run_directory,
    find_job_directories,
    lock_directory,
)
from rnnlab.system.console import format_number, log_info, quote_override_value
from rnnlab.system.files import read_json, write_json
from rnnlab.system.process import get_launcher_rank

_TERMINAL_STATUSES = ("finished", "diverged", "pruned")  # a trial that failed is tried again


class Sweep:
    def __init__(
        self,
        context: HydraContext,
        task: TaskFunction,
        config: DictConfig,
        arguments: list[str],
        config_flags: list[str],
    ) -> None:
        require(
            get_launcher_rank() is None,
            "every rank would run its own sweep; use -m with trainer=ddp",
        )
        require(config.resume is None, "resume takes one run or a sweep's directory, without -m")
        self.context, self.task, self.config, self.flags = context, task, config, config_flags
        values: Any = OmegaConf.to_container(config.sweep, resolve=True)
        with ConfigSection("sweep", values) as section:
            self.settings = section.build(SweepSettings)

        space = {**self.settings.space, **(config.hydra.sweeper.params or {})}
        lines = [*(f"{key}={value}" for key, value in space.items()), *arguments]
        parsed = OverridesParser.create(context.config_loader).parse_overrides(lines)
        by_key = {override.key_or_group: override for override in parsed}  # the last one wins
        by_key.pop("run_dir", None)
        self.dimensions = [override for override in by_key.values() if override.is_sweep_override()]
        fixed = [override for override in by_key.values() if not override.is_sweep_override()]
        self.fixed = [str(override.input_line) for override in fixed]
        # The overrides that define a run, without those that only control execution.
        self.common = [line for line in self.fixed if not _is_execution_override(line)]
        is_search = self.settings.trials is not None
        is_new = not (Path(str(config.run_dir)).expanduser() / SWEEP_FILE).exists()
        check_trials(self._compose_trial, self.dimensions, is_search, is_new)
        execution_overrides = [*self.fixed, *config.hydra.overrides.hydra]
        self.record = {
            "space": [override.input_line for override in self.dimensions],
            "overrides": sorted(self.common),
            "objective": self.settings.objective,
            "is_search": is_search,
            "steering": list(filter(_is_execution_override, execution_overrides)),
        }
        self.directory = self._select_directory()
        self.is_capped = False  # whether a small corpus caps an explicit batch size and warm-up
        self.timed_out: list[int] = []  # the numbers of trials that the scheduler stopped

    def run(self) -> None:
        """Run the remaining trials, test them and print the leaderboard."""
        try:
            with lock_directory(self.directory):
                self._claim_directory()
                trials = self._build_trials()
                self._launch_jobs(self._iter_jobs(trials), isinstance(trials, Grid))
                self._require_no_timeouts()
                self._finalize_sweep()
        except Timeout:
            raise UserError(f"another process is running the sweep in {self.directory}") from None
        except Interrupted as error:
            hint = f"the same command with {Run(self.directory).format_override('run_dir')}"
            raise Interrupted(error.signal_number, f"interrupted; continue with {hint}") from None

    def _compose_trial(self, overrides: list[str]) -> tuple[DictConfig, list[str]]:
        lines = [*self.fixed, *overrides]
        return self.context.config_loader.load_sweep_config(self.config, lines), lines

    def _select_directory(self) -> Path:
        if self.config.run_dir is not None:
            return Path(str(self.config.run_dir)).expanduser()
        if self.settings.name:
            return RUNS_DIRECTORY / self.settings.name
        for directory in find_job_directories(RUNS_DIRECTORY):
            if (directory / SWEEP_FILE).exists() and is_same_sweep(directory, self.record):
                return directory
        return create_run_directory(RUNS_DIRECTORY, "sweep")

    def _claim_directory(self) -> None:
        Run(self.directory).check_no_existing_run()
        if not (self.directory / SWEEP_FILE).exists():
            for directory in self.directory.iterdir():
                if directory.name.isdigit():  # a trial would use it as its run directory
                    Run(directory).check_no_existing_run()
        elif not is_same_sweep(self.directory, self.record):
            raise UserError(
                f"{self.directory} contains a sweep with another search space or other settings; "
                "choose another sweep.name or run_dir"
            )
        else:  # the remaining trials of an earlier release's sweep must match its finished ones
            self.is_capped = read_json(self.directory / SWEEP_FILE).get("capped", True)
        write_json(self.directory / SWEEP_FILE, self.record | {"capped": self.is_capped})

    def _build_trials(self) -> Trials:
        if self.settings.trials is None:
            return Grid(self.dimensions)
        database, family = self.directory / "study.db", get_sweep_family(self.directory)
        return Search(self.dimensions, self.settings.trials, database, self.config.seed, family)

    def _launch_jobs(self, jobs: Iterator[Job], are_independent: bool) -> None:
        launcher_config, parallel = self.config.hydra.launcher, self.settings.parallel
        is_local = launcher_config._target_.endswith("BasicLauncher")
        if is_local and parallel > 1:
            launch_in_subprocesses(jobs, parallel, self.flags)
            return
        self.config.hydra.sweep.dir = str(self.directory)
        launcher = Plugins.instance().instantiate_launcher(self.context, self.task, self.config)
        # A cluster takes a whole grid in parallel; a search must wait for results.
        if are_independent and not is_local and parallel == 1:
            parallel = launcher_config.get("array_parallelism") or 256
        launch_with_hydra(launcher, jobs, parallel)

    def _iter_jobs(self, trials: Trials) -> Iterator[Job]:
        for trial in trials:
            run = Run(self.directory / str(trial.number))
            if run.results["status"] in _TERMINAL_STATUSES:
                self._record_trial(trials, trial, run)
                continue
            progress = f"{trial.number + 1} of {trials.total}"
            log_info(f"trial {trial.number} ({progress}): {' '.join(trial.overrides)}")
            if run.results_file.exists():  # else an old status would be taken for the new one
                run.update_results(status="running", error=None)
            yield self._build_job(trial, partial(self._record_trial, trials, trial, run))

    def _build_job(self, trial: Trial, on_end: Callable[[], None]) -> Job:
        metadata = {"number": trial.number, "overrides": trial.overrides, **trial.metadata}
        if self.is_capped:
            metadata["capped"] = True
        run_dir = f"run_dir={quote_override_value(str(self.directory / str(trial.number)))}"
        trial_override = f"trial={_to_override_literal(metadata)}"
        overrides = [*self.fixed, *trial.overrides, run_dir, trial_override]
        return Job(trial.number, overrides, Run(self.directory / str(trial.number)), on_end)

    def _require_no_timeouts(self) -> None:
        """Name no best trial while one is unfinished, since that would favor the fast ones."""
        require(
            not self.timed_out,
            f"trials {sorted(self.timed_out)} reached the job's time limit; raise "
            "hydra.launcher.timeout_min or max_num_timeout, and continue with the same command "
            f"and {Run(self.directory).format_override('run_dir')}",
        )

    def _record_trial(self, trials: Trials, trial: Trial, run: Run) -> None:
        if run.results.get("error") == TIMEOUT_RESULTS["error"]:
            self.timed_out.append(trial.number)
            log_info(f"trial {trial.number} interrupted: {run.results['error']}")
            return
        _stop_if_interrupted(run)
        if run.results["status"] == "running":
            run.update_results(status="failed", error="its process ended without a result")
        results, objective = run.results, self.settings.objective
        status = results["status"]
        value = get_objective_value(results, objective) if status == "finished" else None
        trials.tell(trial, status, value and to_loss(value, objective))
        log_info(f"trial {trial.number} {status}: {results.get('error') or format_number(value)}")

    def _finalize_sweep(self) -> None:
        objective = self.settings.objective
        leaderboards = build_leaderboards(read_runs([self.directory]), objective)
        entries = [entry for leaderboard in leaderboards for entry in leaderboard.entries]
        top_entries = [leaderboard.entries[0] for leaderboard in leaderboards]
        best_entries = [entry for entry in top_entries if entry.objective is not None]
        tested = entries if self.settings.trials is None else best_entries  # a grid tests all
        records = [record for entry in tested for record in entry.finished]
        untested = [record for record in records if not record.run.results["test"]]
        self._launch_jobs(self._iter_test_jobs(untested), are_independent=True)

        leaderboards = build_leaderboards(read_runs([self.directory]), objective)
        print(f"\n{format_terminal_report(leaderboards)}")
        require(bool(best_entries), f"no trial in {self.directory} finished")
        for record in untested:
            results = record.run.results
            cause = results.get("error") or "its process ended without a result"
            require(bool(results["test"]), f"the test of {record.run.path} failed: {cause}")
        for best_entry in best_entries:
            self._print_best_entry(best_entry)

    def _print_best_entry(self, best_entry: LeaderboardEntry) -> None:
        """Print the best setting, with all of its seeds, and the command that reproduces it."""
        overrides = best_entry.representative.config["trial"]["overrides"]
        setting = [override for override in overrides if get_override_key(override) != "seed"]
        arguments = [*self.flags, *self.common, *overrides]
        name, seeds = str(best_entry.representative.run.path), best_entry.finished
        if len(seeds) > 1:
            seed_override = f"seed={','.join(str(record.seed) for record in seeds)}"
            arguments = ["-m", *self.flags, *self.common, *setting, seed_override]
            name = f"{' '.join(setting) or 'the one setting'}, over {len(seeds)} seeds"
        print(f"\nBest trial: {name}\nReproduce it with: rnnlab train {shlex.join(arguments)}")

    def _iter_test_jobs(self, records: Iterable[RunRecord]) -> Iterator[Job]:
        """Yield test jobs, launched as the trials were, since this machine may have no GPU."""
        for record in records:
            log_info(f"testing {record.run.path}")
            trial = record.config["trial"]
            tested = Trial(trial["number"], trial["overrides"], {"test": True})
            yield self._build_job(tested, partial(_stop_if_interrupted, record.run))


def _stop_if_interrupted(run: Run) -> None:
    if run.results["status"] == "interrupted":
        raise Interrupted(signal.SIGTERM)


def _is_execution_override(override: str) -> bool:
    return override.lstrip("+").startswith(("sweep", "hydra"))


def _to_override_literal(value: Any) -> str:
    """Return `value` in Hydra's override grammar."""
    if isinstance(value, dict):
        items = (f"{key}:{_to_override_literal(item)}" for key, item in value.items())
        return "{" + ",".join(items) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_to_override_literal, value)) + "]"
    return quote_override_value(value) if isinstance(value, str) else json.dumps(value)
