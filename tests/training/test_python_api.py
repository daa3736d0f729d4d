"""Training from Python: `rnnlab.train`, and the modules under a stock Trainer."""

import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings

import hydra
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import rnnlab
from rnnlab.inference.beam import BeamSettings, run_beam_search
from rnnlab.inference.search import Limits, SearchState
from rnnlab.models import FeedForwardLM, Mixture, NgramLM, RecurrentLM
from rnnlab.training import (
    AdamW,
    BestModel,
    FeedForwardModule,
    NgramModule,
    PennTreebank,
    Progress,
    RecurrentModule,
    TextFiles,
)
from tests.support import (
    MINIMAL_TRAINER_OPTIONS,
    VOCAB_SIZE,
    assert_identical,
    build_ngram_model,
    build_recurrent_model,
    load_best_weights,
    load_checkpoint,
    make_random_ids,
    read_metric_history,
    read_results,
)

SMALL_SIZES = {"embedding_size": 16, "hidden_size": 16}
FAMILIES = {
    "recurrent": (RecurrentModule, lambda vocab_size: RecurrentLM(vocab_size, **SMALL_SIZES)),
    "feedforward": (FeedForwardModule, lambda vocab_size: FeedForwardLM(vocab_size, **SMALL_SIZES)),
    "ngram": (NgramModule, lambda vocab_size: NgramLM(vocab_size, order=3)),
}


def build_trainer(**options):
    return pl.Trainer(**MINIMAL_TRAINER_OPTIONS | options)


@pytest.fixture
def data(workspace):
    return TextFiles(path=str(workspace.corpus), batch_size=6, window=16)


@pytest.mark.slow
def test_train_function_matches_command_line(workspace):
    run = rnnlab.train(*workspace.build_arguments("python", "model=gru")[1:])
    assert run.results["test"] == read_results(workspace.train("command", "model=gru"))["test"]
    assert rnnlab.load(run.path).score("a cat")
    with pytest.raises(rnnlab.UserError, match=r"did you mean model\.layers"):
        rnnlab.train("model.layer=2")


def get_process_state():
    return [
        *(torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        *(dict(os.environ), sys.argv[:], sys.path[:], os.getcwd(), warnings.filters[:]),
        *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)),
        *(gc.isenabled(), torch.get_num_threads()),
        logging.getLogger("pytorch_lightning").level,
    ]


@pytest.mark.slow
def test_train_function_restores_process_state(workspace):
    # The first call imports libraries, which modify the process state.
    rnnlab.train(*workspace.build_arguments("first", "adapt=dynamic")[1:])
    with hydra.initialize(version_base="1.3"):
        before, frozen_count = get_process_state(), gc.get_freeze_count()
        run = rnnlab.train(
            *workspace.build_arguments("run", "adapt=dynamic", "data.held_out=0.06")[1:]
        )
        rnnlab.load(run.path, dynamic=True).generate("a cat")
        assert get_process_state() == before
        assert gc.get_freeze_count() <= frozen_count  # reference counting may free frozen objects
        assert hydra.compose(overrides=["+custom=1"]) == {"custom": 1}


def test_train_function_works_in_thread(workspace):
    thread = threading.Thread(target=rnnlab.train, args=workspace.build_arguments("run")[1:])
    thread.start()
    thread.join()
    assert read_results(workspace.directory / "run")["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module_class", "model_class"),
    [("lstm", RecurrentModule, RecurrentLM), ("feedforward", FeedForwardModule, FeedForwardLM)],
)
def test_python_defaults_match_command_line_weights(workspace, name, module_class, model_class):
    overrides = ["trainer.max_steps=3", "trainer.precision=32-true", "trainer.limit_val_batches=1"]
    run = rnnlab.train(
        f"model={name}", *overrides, "trainer.accelerator=cpu", "trial={test:false}", "adapt=none"
    )
    data = PennTreebank()
    torch.manual_seed(0)
    module = module_class(model_class(data.vocab_size))
    build_trainer(max_steps=3, limit_val_batches=0).fit(module, data)
    assert_identical(dict(module.model.state_dict()), load_best_weights(run.path))


@pytest.mark.parametrize("name", FAMILIES)
def test_stock_trainer_fits_validates_tests_predicts_and_reloads(workspace, data, name):
    module_class, build_model = FAMILIES[name]
    module, checkpoint_callback = (
        module_class(build_model(data.vocab_size)),
        ModelCheckpoint(monitor="valid/perplexity"),
    )
    trainer = pl.Trainer(
        max_epochs=9,
        accelerator="cpu",
        log_every_n_steps=10,
        logger=CSVLogger("logs"),
        callbacks=[
            EarlyStopping("valid/perplexity", min_delta=1000, patience=1),
            checkpoint_callback,
        ],
    )
    trainer.fit(module, data)
    logs = workspace.directory / "logs/lightning_logs/version_0"
    curve = [value for _, value in read_metric_history(logs, "valid/perplexity")]
    assert curve == module.validation_perplexities
    assert len(curve) == (1 if name == "ngram" else 2)
    assert name == "ngram" or read_metric_history(logs, "train/perplexity")

    loaded = module_class.load_from_checkpoint(checkpoint_callback.best_model_path)
    assert trainer.validate(loaded, data) == [{"valid/perplexity": pytest.approx(min(curve))}]
    (test_metrics,) = trainer.test(loaded, data)
    log_probs = torch.cat(trainer.predict(loaded, data))
    assert test_metrics == {"test/perplexity": pytest.approx(log_probs.mean().neg().exp().item())}
    rnnlab.save(loaded.model, data.codec, "saved")
    text = data.codec.decode(data.data.corpus.test.ids[1:].tolist()).replace("</s>", "\n")
    assert rnnlab.load("saved").perplexity(text) == pytest.approx(test_metrics["test/perplexity"])
    assert test_metrics["test/perplexity"] < 12


def test_callbacks_ignore_sanity_check_of_stock_trainer(workspace, data):
    module = RecurrentModule(RecurrentLM(data.vocab_size, **SMALL_SIZES))
    callbacks = [BestModel(workspace.directory / "best", data.codec), Progress()]
    build_trainer(max_steps=2, num_sanity_val_steps=2, callbacks=callbacks).fit(module, data)
    assert_identical(dict(rnnlab.load("best").model.state_dict()), dict(module.model.state_dict()))


@pytest.mark.parametrize("name", FAMILIES)
def test_fast_dev_run_trains_one_step(data, name):
    module_class, build_model = FAMILIES[name]
    trainer = pl.Trainer(fast_dev_run=True, accelerator="cpu")
    trainer.fit(module_class(build_model(data.vocab_size)), data)
    assert trainer.global_step == 1
    assert trainer.callback_metrics["valid/perplexity"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("save_interval", [{"every_n_train_steps": 7}, {"every_n_epochs": 1}])
def test_stock_checkpoint_resumes_exactly(workspace, data, save_interval):
    def fit_module(callbacks=(), **options):
        torch.manual_seed(0)
        module = RecurrentModule(RecurrentLM(data.vocab_size, **SMALL_SIZES), AdamW())
        trainer = build_trainer(
            max_epochs=2, enable_checkpointing=bool(callbacks), callbacks=[*callbacks]
        )
        trainer.fit(module, data, **options)
        return module.state_dict()

    uninterrupted = fit_module(
        [ModelCheckpoint("checkpoints", "{step:03}", save_top_k=-1, **save_interval)]
    )
    assert_identical(
        fit_module(ckpt_path=min(workspace.directory.glob("checkpoints/*"))), uninterrupted
    )


def test_run_checkpoint_stores_position_and_loads_as_module(trained_runs):
    checkpoint = load_checkpoint(trained_runs["lstm"])
    assert "loops" not in checkpoint
    assert checkpoint["position"] == {
        "epoch": 3,
        "batch": 0,
        "batches_done": checkpoint["global_step"],
    }
    module = RecurrentModule.load_from_checkpoint(trained_runs["lstm"] / "checkpoints/last.ckpt")
    assert_identical(dict(module.state_dict()), dict(checkpoint["state_dict"]))


def test_loaded_model_trains_with_dropout_and_keeps_bias(workspace, trained_runs):
    model, modes = rnnlab.load(trained_runs["lstm"], device="cpu").model, []
    bias = model.head.bias.detach().clone()
    model.layers[0].register_forward_pre_hook(lambda cell, _: modes.append(cell.training))
    data = TextFiles(path=str(workspace.corpus), vocabulary=str(trained_runs["lstm"]))
    trainer = build_trainer(
        max_steps=1,
        limit_val_batches=0,
        callbacks=[LearningRateMonitor()],
        logger=CSVLogger("logs"),
    )
    trainer.fit(RecurrentModule(model, AdamW(lr=1e-6)), data)
    assert modes == [True]
    assert_close(model.head.bias.detach(), bias, atol=1e-4, rtol=0)


def test_mismatched_data_is_rejected(workspace, data):
    with pytest.raises(rnnlab.UserError, match="12 words and the data 27"):
        build_trainer().fit(RecurrentModule(build_recurrent_model()), data)
    with pytest.raises(rnnlab.UserError, match="context='sentence'"):
        build_trainer().fit(
            RecurrentModule(build_recurrent_model(27)),
            TextFiles(path=str(workspace.corpus), context="sentence"),
        )
    with pytest.raises(rnnlab.UserError, match=r"did you mean data\.batch_size"):
        PennTreebank(batchsize=3)


def test_padding_is_excluded_from_loss_and_perplexity():
    model, tokens = build_recurrent_model(), make_random_ids(2, 9)
    targets = tokens.roll(-1, 1)
    padded = targets.index_fill(1, torch.tensor([6, 7, 8]), -1)
    unpadded_loss = model.loss(tokens[:, :6], targets[:, :6], model.initial_state(2)).objective
    assert_close(model.loss(tokens, padded, model.initial_state(2)).objective, unpadded_loss)
    trainer = build_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(RecurrentModule(model), DataLoader(TensorDataset(tokens, padded), 2))
    assert_close(trainer.callback_metrics["train/perplexity"].float(), unpadded_loss.exp().detach())


class WordConditionedLM(RecurrentLM, name="word_conditioned"):
    """Its source is one word, whose embedding sets the initial state."""

    def condition(self, state, source):
        return ((self.embed(source).tanh(), 5 * self.embed(source)),)


def test_conditioned_model_learns_initial_state_and_supports_beam_search():
    model = WordConditionedLM(VOCAB_SIZE, embedding_size=16, hidden_size=16, tied=False)
    token_ids = torch.arange(2, VOCAB_SIZE)
    end_ids = torch.zeros_like(token_ids)
    optimizer = torch.optim.Adam([model.input_embedding, *model.head.parameters()], 0.03)
    for _ in range(150):
        state = model.initial_state(len(token_ids), token_ids)
        loss = model.loss(
            torch.stack([end_ids, token_ids], 1), torch.stack([token_ids, end_ids], 1), state
        )
        optimizer.zero_grad()
        loss.objective.backward()
        optimizer.step()
    mixture = Mixture([model.eval(), build_ngram_model(2)], [0.9, 0.1])
    start = SearchState([(0,)] * len(token_ids), mixture.initial_state(len(token_ids), token_ids))
    hypotheses = run_beam_search(mixture, start, BeamSettings(3), Limits(4))
    assert [best.tokens for (best,) in hypotheses] == [
        (token_id, 0) for token_id in token_ids.tolist()
    ]


def test_embeddings_and_hidden_states_align_with_input_words(workspace, trained_runs):
    predictor = rnnlab.load(
        workspace.train("run", "model.layers=2", "trainer.max_steps=3"), device="cpu"
    )
    model, ids = predictor.model, predictor.codec.encode("the cats , see")
    assert_close(predictor.embeddings(["The", "cats"]), model.embedding[ids[:2]].detach())
    with torch.no_grad():
        embeddings = model.input_norm(model.embedding[[0, *ids]])[:, None]
        first = model.layers[0](embeddings, model.layers[0].initial_state(1))[0]
        second = model.layers[1](first, model.layers[1].initial_state(1))[0]
    hidden_states = predictor.hidden_states(["a", "The cats, see"])
    assert_close(
        [layer[1:] for layer in hidden_states], [output[[1, 3, 4], 0] for output in (first, second)]
    )
    with pytest.raises(rnnlab.UserError, match="'zebra' is not in"):
        predictor.embeddings(["zebra"])
    with pytest.raises(rnnlab.UserError, match="this model is ngram"):
        rnnlab.load(trained_runs["ngram"]).hidden_states("a cat")
