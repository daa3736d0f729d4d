"""Split discovery, and the exclusion of held-out text from training."""

import gzip
import os

import pytest

from rnnlab.data.cache import get_cache_directory
from rnnlab.errors import UserError
from rnnlab.runs.data_config import DataConfig
from tests.support import read_results


def load_corpus(**settings):
    values = {key: str(value) for key, value in settings.items()}
    return DataConfig({"corpus": "text", "min_count": 1, "tokenizer": "char", **values}).corpus


def decode_sentences(corpus, split):
    lines = corpus.codec.decode(getattr(corpus, split).ids[1:].tolist())
    return lines.split("</s>")[:-1]


def write_letter_files(workspace, files):
    """Write files that each repeat one letter, so that a leak between splits is visible."""
    for name, letter in files.items():
        workspace.write(f"set/{name}", f"{letter}\n" * 40)


def get_split_letters(workspace, **settings):
    """Return the letters in each split, using a tokenizer that has no unknown tokens."""
    corpus = load_corpus(tokenizer="bpe", **{"path": workspace.directory / "set"} | settings)
    splits = ("train", "valid", "test")
    return [
        "".join(sorted({line.strip() for line in decode_sentences(corpus, split)}))
        for split in splits
    ]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"train.txt": "a", "valid.txt": "b", "test.txt": "c", "README.txt": "x"}, "a b c"),
        (
            {"wiki.train.tokens": "a", "wiki.dev.tokens": "b", "Test.TXT": "c", "notes.txt": "x"},
            "a b c",
        ),
        ({"train/1.txt": "a", "train/2.md": "d", "valid/1.txt": "b", "test/1.txt": "c"}, "ad b c"),
        (
            {"train-00000.txt": "a", "train-00001.txt": "d", "val.txt": "b", "test-0.txt": "c"},
            "ad b c",
        ),
        ({"train.txt": "a", "eval.txt": "b", "test.txt": "c"}, "a b c"),
        ({"train.txt": "a", "valid.txt": "b", "eval.txt": "c"}, "a b c"),
        ({"train.txt": "a", "eval.txt": "b"}, "a b a"),
        ({"train": "a", "valid": "b", "testset": "c", "Makefile": "x"}, "a b c"),
        ({"book.txt": "a", "zebra.txt": "d", "test.txt": "c"}, "ad d c"),
        ({"contest.txt": "a", "great_train_robbery.txt": "d", "interval.txt": "e"}, "ade e e"),
        ({"one": "a", "two": "d", "LICENSE": "x"}, "ad d d"),
    ],
)
def test_file_names_determine_splits(workspace, files, expected):
    write_letter_files(workspace, files)
    assert get_split_letters(workspace) == expected.split()


def test_explicit_held_out_file_is_excluded_from_training(workspace):
    write_letter_files(workspace, {"a.txt": "a", "b.txt": "b", "c.txt": "c"})
    assert get_split_letters(workspace, test=workspace.directory / "set/b.txt") == ["ac", "c", "b"]
    write_letter_files(workspace, {"train_and_test.txt": "x"})
    with pytest.raises(UserError, match="both train and test"):
        get_split_letters(workspace)


def test_discovery_lists_skipped_files_follows_links_and_ignores_runs(workspace):
    write_letter_files(workspace, {"a.txt": "a", "cover.jpg": "x"})
    workspace.write("elsewhere/b.md", "b\n" * 40)
    os.symlink(workspace.directory / "elsewhere", "set/linked")
    os.symlink(workspace.directory / "set", "elsewhere/loop")
    overrides = ["data.path=set", "model=ngram", "model.order=2"]
    assert "skipped as not data: cover.jpg" in workspace.try_train("set/runs/first", *overrides).err
    second = workspace.train("set/runs/second", *overrides)
    assert get_split_letters(workspace) == ["ab", "b", "b"]
    assert (
        read_results(second)["test"] == read_results(workspace.directory / "set/runs/first")["test"]
    )


def make_long_lines(numbers):
    return [
        f"this is the sentence that bears the number {number:04} and is long" for number in numbers
    ]


def test_generated_splits_drop_long_training_duplicates(workspace):
    tail = [line for n in range(5) for line in (*make_long_lines([n, 900 + n]), "yes")]
    text = workspace.write("a.txt", "\n".join(["yes", *make_long_lines(range(100)), *tail]))
    corpus = load_corpus(path=text)
    held_out = [line for split in ("valid", "test") for line in decode_sentences(corpus, split)]
    assert "yes" in held_out
    assert set(held_out) & set(decode_sentences(corpus, "train")) == {"yes"}
    assert set(held_out) >= set(make_long_lines(range(901, 905)))
    assert corpus.test.overlap == 0


def test_explicit_split_overlap_is_stored_and_printed(workspace):
    train = workspace.write("train.txt", "\n".join(make_long_lines(range(100))))
    test = workspace.write("test.txt", "\n".join(make_long_lines([1, 200, 300, 400])))
    result = workspace.try_train("run", "model=ngram", f"data.path={train}", f"data.test={test}")
    assert read_results(workspace.directory / "run")["test"]["overlap"] == 0.25
    assert "25.0% of the test text repeats" in result.out


def test_project_gutenberg_boilerplate_is_removed(workspace):
    def add_boilerplate(story):
        markers = [
            f"*** {word} OF THE PROJECT GUTENBERG EBOOK A ***\r\n" for word in ("START", "END")
        ]
        return "header\r\n" * 9 + markers[0] + story + markers[1] + "licence\r\n" * 90

    book = workspace.write(
        "books.txt.gz",
        gzip.compress((add_boilerplate("a\r\n" * 50) + add_boilerplate("b\r\n" * 50)).encode()),
    )
    clean = workspace.write("clean.txt", "a\n" * 50 + "b\n" * 50)
    assert load_corpus(path=book).fingerprint == load_corpus(path=clean).fingerprint
    result = workspace.try_train("run", "model=ngram", f"data.path={book}")
    assert "Project Gutenberg" in result.err
    assert "Project Gutenberg" in read_results(workspace.directory / "run")["notes"][0]


@pytest.mark.parametrize("corrupt", [lambda ids: ids[: len(ids) // 2], lambda ids: ids[::-1]])
def test_corrupt_cache_is_rebuilt(workspace, monkeypatch, corrupt):
    monkeypatch.setenv("RNNLAB_CACHE", str(workspace.directory / "cache"))
    expected = load_corpus(path=workspace.corpus).train.ids.tolist()
    (file,) = get_cache_directory().glob("corpora/*/train.ids")
    file.write_bytes(corrupt(file.read_bytes()))
    assert load_corpus(path=workspace.corpus).train.ids.tolist() == expected


def write_shards(workspace, corpus_name, names):
    """Write a text file or a pair of files for each of `names`, which repeats its own letter."""
    for name, letter in zip(names, "abcdef", strict=False):
        text = "".join(f"{letter} {number}\n" for number in range(40))
        for suffix in (".txt",) if corpus_name == "text" else (".en", ".es"):
            workspace.write(f"set/{name}{suffix}", text)


def load_letters(corpus_name, **settings):
    """Return the letters in each split of the corpus under `set`, and its messages."""
    languages = {"source": "en", "target": "es"} if corpus_name == "parallel" else {}
    values = {"corpus": corpus_name, "path": "set", "tokenizer": "bpe", **languages, **settings}
    corpus = DataConfig(values).corpus
    texts = [" ".join(decode_sentences(corpus, split)) for split in ("train", "valid", "test")]
    letters = ["".join(sorted(filter(str.isalpha, set(text)))) for text in texts]
    return letters, "\n".join(corpus.messages)


@pytest.mark.parametrize("corpus_name", ["text", "parallel"])
@pytest.mark.parametrize(
    ("names", "expected", "skipped"),
    [
        (["corpus", "newstest2014"], "a a b", None),
        (["corpus", "flores.devtest", "flores.dev"], "a c b", None),
        (["corpus", "newsdev2016", "newsdiscusstest2015"], "a b c", None),
        (["train", "tst2013", "extra"], "a a b", "extra"),
        (["wiki_train", "wiki_test"], "a a b", None),
        (["corpus", "corpusTest"], "a a b", None),
        (["train", "flickr_test"], "a a b", None),
        (["train", "test", "test_2017", "valid", "eval"], "a d b", "eval."),
        (["train", "test-00000-of-00002", "test-00001-of-00002"], "a a bc", None),
    ],
)
def test_text_and_pairs_share_split_names(workspace, corpus_name, names, expected, skipped):
    write_shards(workspace, corpus_name, names)
    letters, messages = load_letters(corpus_name)
    assert letters == expected.split()
    assert f"in no split: {skipped}" in messages if skipped else "skipped" not in messages


@pytest.mark.parametrize("corpus_name", ["text", "parallel"])
def test_titles_with_split_words_need_data_train(workspace, corpus_name):
    write_shards(workspace, corpus_name, ["emma", "night_train", "acid_test"])
    with pytest.raises(UserError, match=r"acid_test, night_train may be titles.*data\.train"):
        load_letters(corpus_name)
    assert load_letters(corpus_name, path=None, train="set")[0][0] == "abc"


@pytest.mark.parametrize("corpus_name", ["text", "parallel"])
def test_several_test_sets_need_data_test(workspace, corpus_name):
    write_shards(workspace, corpus_name, ["train", "test_2016", "test_2017"])
    with pytest.raises(UserError, match=r"several test sets.*data\.test"):
        load_letters(corpus_name)
    test = "set/test_2017.txt" if corpus_name == "text" else "set/test_2017"
    letters, messages = load_letters(corpus_name, test=test)
    assert (letters, "in no split: test_2016" in messages) == (["a", "a", "c"], True)


@pytest.mark.parametrize("corpus_name", ["text", "parallel"])
def test_data_train_takes_list_and_skips_held_out_files(workspace, corpus_name):
    write_shards(workspace, corpus_name, ["one/train", "one/test", "two/corpus", "three/corpus"])
    letters, messages = load_letters(corpus_name, path=None, train=["set/one", "set/two"])
    assert (letters[0], "in no split: test" in messages) == ("ac", True)


def format_labelled_table(labels):
    rows = [f"{x} {n},{x} {n},{x} {n},{label}\n" for n in range(40) for x, label in labels.items()]
    return "text,en,es,Split\n" + "".join(rows)


@pytest.mark.parametrize("corpus_name", ["text", "parallel"])
def test_split_column_defines_splits(workspace, corpus_name):
    workspace.write("set/all.csv", format_labelled_table({"c": "test", "a": "Train", "b": "dev"}))
    file = "set/all.csv"
    for settings in ({}, {"path": file}, {"path": None, "train": file}, {"test": file}):
        assert load_letters(corpus_name, **settings)[0] == ["a", "b", "c"]
    assert load_letters(corpus_name, split_column=None)[0][0] == "abc"
    workspace.write("set/all.csv", format_labelled_table({"a": "train", "b": "2"}))
    with pytest.raises(UserError, match=r"all\.csv \(2\).*data\.split_column"):
        load_letters(corpus_name)


def test_held_out_file_is_not_trained_on_despite_its_labels(workspace):
    workspace.write("set/train.csv", format_labelled_table({"a": "train"}))
    workspace.write("set/test.csv", format_labelled_table({"c": "train"}))
    assert load_letters("text")[0] == ["a", "a", "c"]


@pytest.mark.parametrize("corpus_name", ["hub", "parallel"])
def test_hub_splits_are_named_like_files(workspace, corpus_name):
    import datasets

    splits = {"train": "a", "eval": "b", "devtest": "c", "unsupervised": "d"}
    for split, letter in splits.items():
        rows = "".join(f"{letter} {n},{letter} {n},{letter} {n}\n" for n in range(40))
        workspace.write(f"hub/{split}.csv", f"text,en,es\n{rows}")
    entries = "".join(f"  - split: {split}\n    path: {split}.csv\n" for split in splits)
    card = f"---\nconfigs:\n- config_name: default\n  data_files:\n{entries}---\n"
    workspace.write("hub/README.md", card)

    def get_library_state():
        return datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()

    def load_hub_letters(**settings):
        languages = {"source": "en", "target": "es"} if corpus_name == "parallel" else {}
        values = {"corpus": corpus_name, "name": "hub", "tokenizer": "bpe", **languages, **settings}
        corpus = DataConfig(values).corpus
        letters = [decode_sentences(corpus, s)[0].strip()[0] for s in ("train", "valid", "test")]
        return "".join(letters), corpus.messages[0]

    state = get_library_state()
    assert load_hub_letters() == ("abc", "skipped as in no split: unsupervised")
    assert load_hub_letters(test="unsupervised") == ("abd", "skipped as in no split: devtest")
    assert get_library_state() == state == (True, datasets.logging.WARNING)


def test_oversized_hub_split_is_rejected_before_loading(workspace):
    with workspace.write("hub/train.txt", "").open("wb") as file:
        file.truncate((16 << 30) + 1)
    with pytest.raises(UserError, match="the limit is 16 GiB"):
        DataConfig({"corpus": "hub", "name": "hub"}).corpus  # noqa: B018


def test_unwritable_cache_falls_back_to_working_directory(workspace, monkeypatch):
    monkeypatch.setenv("RNNLAB_CACHE", str(workspace.write("file", "") / "cache"))
    load_corpus(path=workspace.corpus)
    assert list(workspace.directory.glob(".rnnlab_cache/corpora/*/train.ids"))
