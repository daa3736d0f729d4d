"""Write docs/settings.md and the options in conf/ from the constructors' signatures.

python docs/write_settings.py
"""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import yaml

from rnnlab.config.validation import REQUIRED, get_defaults, get_parameters, to_jsonable
from rnnlab.data.corpora.base import Corpus
from rnnlab.data.sentences import TextLayout
from rnnlab.data.tokenization import Tokenization
from rnnlab.dynamic.stage import Stage
from rnnlab.jobs.config_groups import iter_group_options
from rnnlab.jobs.sweeps.definition import SweepSettings
from rnnlab.jobs.training_config import CALLBACKS
from rnnlab.models import FeedForwardLM, NgramLM, RecurrentLM, Seq2Seq
from rnnlab.models.cells import Cell
from rnnlab.models.heads import PointerHead
from rnnlab.models.recurrent import Regularizers
from rnnlab.models.transformer import TransformerLM
from rnnlab.optimization.optimizers import Optimizer
from rnnlab.optimization.schedules import Schedule
from rnnlab.runs.data_config import BatchingConfig
from rnnlab.training.loggers import WeightsAndBiases
from rnnlab.training.modules.neural import SoftmaxSettings
from rnnlab.training.trainer_settings import TrainerSettings

PAGE = Path(__file__).with_name("settings.md")
CONFIGS = Path(__file__).parents[1] / "conf"

_INTRODUCTION = """\
# Settings

Give a setting on the command line as `model.dropout=0.2`, and choose a group's option as
`model=gru`. The defaults below are the classes' own. A corpus, an optimizer or an `experiment=` may
bring others, and `--cfg job` prints those that a command would use.

`python docs/write_settings.py` generates this page from the code.

## A setting is used or refused

A setting on the command line takes effect as given, or the command ends with one line that says why
it cannot. For example, `model=ngram optimizer.lr=0.1` is refused, and so is a `softmax.samples`
that is not below the size of the vocabulary. Turning a feature off, with `false`, `0` or `null`, is
allowed where the feature does not apply.

- Without `data.batch_size`, it is 48, or fewer for a small corpus, and the run's `config.yaml` has
  the value used. A `data.batch_size * data.window` above the number of training tokens is refused.
- Either `trainer.max_steps` or `trainer.max_epochs` alone replaces both limits of the defaults, the
  recipe or the resumed run. If you give both, training ends at the first.
- A value from a file, such as a recipe or a stored config, counts as a default. It is not refused
  where it does not apply.
- In a sweep over several models, a setting is refused only if none of the trials uses it.
"""
_NOT_SETTINGS = {"model.context", "model.regularizers", "trainer.others"}
_GENERATED_NOTICE = "`python docs/write_settings.py` generates this file from the code."
_SELECTOR_MEANINGS = {
    "model.family": "the registered name of the model class",
    "data.corpus": "the registered name of the corpus class",
    "optimizer.name": "the registered name of the optimizer class",
    "adapt.name": "the stage that follows static evaluation",
    "logger.name": "the experiment tracker; every run also writes metrics.csv",
    "optimizer.decay_fraction": "the final fraction of training in which the rate decays; None: "
    "0.7 if the schedule is linear (0 for sgd), and otherwise 1",
}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


class Table(NamedTuple):
    title: str
    prefix: str
    classes: list[type]
    provided_count: int | None = None  # arguments that come from rnnlab; None: as the class says


@dataclass
class ScheduleChoice:
    """The two settings that `build_optimizer` reads to select a schedule."""

    schedule: str = "linear"  # the shape of the decay: linear, cosine or your own
    schedule_settings: dict[str, Any] | None = None  # the schedule's own settings


def iter_tables() -> Iterator[Table]:
    yield Table("`model=lstm`, `gru`, `rnn`, `mogrifier` and `awd_lstm`", "model", [RecurrentLM])
    yield Table("Their regularizers", "model.regularizers", [Regularizers])
    yield Table("`model.cell=mogrifier`", "model.cell_settings", [Cell.get_registry()["mogrifier"]])
    yield Table("`model.head=pointer`", "model.head_settings", [PointerHead])
    for family in (FeedForwardLM, TransformerLM, Seq2Seq, NgramLM):
        yield Table(f"`model={family.registered_name}`", "model", [family])
    yield Table("The softmax in training", "softmax", [SoftmaxSettings])
    yield Table("Every corpus", "data", [BatchingConfig, Tokenization, TextLayout])
    for name in ("text", "hub", "brown", "parallel", "multi30k", "captions"):
        yield Table(f"`data={name}`", "data", [Corpus.get_registry()[name]])
    for name in ("muon", "adamw", "sgd"):
        yield Table(f"`optimizer={name}`", "optimizer", [Optimizer.get_registry()[name]])
    yield Table("The learning-rate schedule", "optimizer", [ScheduleChoice, Schedule])
    yield Table("The Trainer", "trainer", [TrainerSettings])
    for name, (cls, provided_count) in CALLBACKS.items():
        yield Table(f"The callback `{name}`", f"callbacks.{name}", [cls], provided_count)
    for name in ("dynamic", "cache"):
        yield Table(f"`adapt={name}`", "adapt", [Stage.get_registry()[name]])
    yield Table("Sweeps", "sweep", [SweepSettings])
    yield Table("`logger=wandb`", "logger", [WeightsAndBiases])


def find_comment(cls: type, name: str) -> str | None:
    """The comment after a setting, or else on the line above it."""
    for owner in (
        item
        for item in cls.__mro__
        if item.__module__.startswith("rnnlab") or item is ScheduleChoice
    ):
        source = Path(__file__).read_text() if owner is ScheduleChoice else inspect.getsource(owner)
        if trailing := re.search(rf"^ +{name}: .*  # (.*)", source, re.MULTILINE):
            return trailing[1]
        if above := re.search(rf"^ +# (.)(.*)\.\n +{name}: ", source, re.MULTILINE):
            return above[1].lower() + above[2]
    return None


def format_values(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return ", ".join(f"`{item}`" for item in dict.fromkeys(map(str, arguments)))
    if origin in (Union, UnionType):
        return ", ".join(map(format_values, arguments))
    if origin is Annotated:
        bounds = [
            f"{sign} {getattr(limit, name):,}"
            for limit in arguments[1:]
            for name, sign in _BOUNDS.items()
            if getattr(limit, name, float("inf")) != float("inf")
        ]
        return f"{format_values(arguments[0])} {' and '.join(bounds)}".strip()
    if annotation is NoneType:
        return "`null`"
    cls = origin or annotation
    return "list" if cls is tuple else cls.__name__ if cls.__module__ == "builtins" else "dict"


def format_cell(comment: str) -> str:
    return comment.replace("None", "`null`").replace("<unk>", "`<unk>`").replace("|", r"\|")


def iter_class_rows(table: Table, meanings: dict[str, str]) -> Iterator[str]:
    """A setting that has no comment means what it did where `meanings` last saw it."""
    for cls in table.classes:
        provided_count = (
            getattr(cls, "provided_argument_count", 0)
            if table.provided_count is None
            else table.provided_count
        )
        for name, setting in list(get_parameters(cls).items())[provided_count:]:
            if (key := f"{table.prefix}.{name}") in _NOT_SETTINGS:
                continue
            meaning = _SELECTOR_MEANINGS.get(key) or find_comment(cls, name) or meanings[key]
            meanings.setdefault(key, meaning)
            hints = get_type_hints(setting.owner.__init__, include_extras=True)
            default = "required"
            if setting.default is not REQUIRED:
                default = "`{}`".format(
                    json.dumps(to_jsonable(setting.default, key)).replace('"', "")
                )
            yield f"| `{key}` | {default} | {format_values(hints[name])} | {format_cell(meaning)} |"


def iter_config_rows(job: str) -> Iterator[str]:
    text = (CONFIGS / f"{job}.yaml").read_text()
    for key, default, comment in re.findall(r"^(\w+): *(.*?) *# (.*)", text, re.MULTILINE):
        yield f"| `{key}` | {f'`{default}`' if default not in ('', '???') else ''} | {comment} |"


def render_page() -> str:
    lines, meanings = [_INTRODUCTION], {}
    for job in ("train", "evaluate"):
        lines += [f"## `rnnlab {job}`\n", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += [*iter_config_rows(job), ""]
    for table in iter_tables():
        lines += [f"## {table.title}\n", "| Setting | Default | Values | Meaning |"]
        lines += ["|---|---|---|---|", *iter_class_rows(table, meanings), ""]
    return "\n".join(lines)


def collect_meanings() -> dict[str, str]:
    """Return the first description that the page gives of each setting."""
    meanings: dict[str, str] = dict(_SELECTOR_MEANINGS)
    for table in iter_tables():
        list(iter_class_rows(table, meanings))
    return meanings


def iter_yaml_lines(
    values: dict[str, Any], prefix: str, cls: type, meanings: dict[str, str], indent: str = ""
) -> Iterator[str]:
    """Yield a commented line for each of `values`, whose keys start with `prefix`."""
    for name, value in values.items():
        key = f"{prefix}.{name}".lstrip(".")
        if isinstance(value, dict) and value:
            yield f"{indent}{name}:"
            yield from iter_yaml_lines(value, key, cls, meanings, f"{indent}  ")
            continue
        text = yaml.safe_dump([value], default_flow_style=True, width=1000).strip()[1:-1]
        meaning = _SELECTOR_MEANINGS.get(key) or find_comment(cls, name) or meanings[key]
        yield f"{indent}{name}: {text} # {meaning.replace('None', 'null')}"


def render_configs() -> dict[Path, str]:
    """Return the content of each generated file in conf/."""
    trainer = {k: v for k, v in get_defaults(TrainerSettings).items() if k != "others"}
    callbacks = {name: get_defaults(cls, count) for name, (cls, count) in CALLBACKS.items()}
    options = {
        "trainer/default": (TrainerSettings, {"trainer": trainer}),
        "callbacks/default": (object, {"callbacks": callbacks}),
        "softmax/default": (SoftmaxSettings, {"softmax": get_defaults(SoftmaxSettings)}),
        "sweep/grid": (SweepSettings, {"sweep": get_defaults(SweepSettings)}),
        "adapt/none": (object, {"adapt": {"name": "none"}}),
    }
    for group, cls, sections in iter_group_options():
        if cls.is_built_in():
            options[f"{group}/{cls.registered_name}"] = cls, sections

    files, meanings = {}, collect_meanings()
    for option, (cls, sections) in options.items():
        group, is_global = option.partition("/")[0], len(sections) > 1
        values, prefix = (sections, "") if is_global else (sections[group], group)
        lines = ["# @package _global_"] if is_global else []
        lines.append(f"# {option.replace('/', '=')}. {_GENERATED_NOTICE}")
        if cls is not object and (summary := (cls.__doc__ or "").partition("\n")[0]).endswith("."):
            lines.append(f"# {summary}")
        lines += iter_yaml_lines(values, prefix, cls, meanings)
        files[CONFIGS / f"{option}.yaml"] = "\n".join([*lines, ""])
    return files


if __name__ == "__main__":
    for path, content in (render_configs() | {PAGE: render_page()}).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(content, encoding="utf-8")
