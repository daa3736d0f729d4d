"""Reading, segmenting and tokenizing text files."""

import gzip
import json
import os
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnlab.data import sources
from rnnlab.data.codec import Codec
from rnnlab.data.corpora.base import FileCorpus, HubCorpus
from rnnlab.data.preparation import get_tokenizer_warning, prepare_corpus
from rnnlab.data.sentences import MAX_SENTENCE_CHARACTERS, Segmenter, TextLayout
from rnnlab.data.tokenization import Tokenization
from rnnlab.errors import UserError
from rnnlab.inference.bulk_encoding import BulkEncoder
from tests.support import make_toy_text

LINES = ["the café is open", "NA", "007", 'a "quoted" word, twice', "the end"]
CLEAN = "\n".join(LINES) + "\n"
TABLE = 'id,text\n1,the café is open\n2,NA\n3,007\n4,"a ""quoted"" word, twice"\n5,the end\n'
JSON_LINES = "".join(json.dumps({"id": 1, "text": line}) + "\n" for line in LINES)
JAPANESE = "".join(
    f"{who}は毎日{where}へ行きます。"
    for who in ("私", "先生", "友達")
    for where in ("学校", "図書館", "公園")
)


def load_source(path, **settings):
    return FileCorpus(path=str(path), **settings).load_sources()["train"]


def read_sentences(path, unit="auto", **format_options):
    documents = [list(lines) for lines in load_source(path, **format_options).read()]
    segmenter = Segmenter.from_sample([line for lines in documents for line in lines], unit)
    return [sentence for lines in documents for sentence in segmenter(lines)]


def load_corpus(path, layout=None, **settings):
    return prepare_corpus(
        {"train": load_source(path)},
        layout or TextLayout(),
        Tokenization(**{"min_count": 1, **settings}),
    )


def decode_split(corpus, split):
    return corpus.codec.vocabulary.decode(getattr(corpus, split).ids[1:].tolist())


FILE_VARIANTS = {
    "bom.txt": "\ufeff" + CLEAN,
    "crlf.txt": CLEAN.replace("\n", "\r\n"),
    "cr.txt": CLEAN.replace("\n", "\r"),
    "decomposed.txt": unicodedata.normalize("NFD", CLEAN),
    "no-break.txt": CLEAN.replace(" ", "\xa0"),
    "blank.txt": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "unended.txt": CLEAN.rstrip(),
    "marked.txt": "".join(f"<s> {line} </s>\n" for line in LINES),
    "packed.txt.gz": gzip.compress(CLEAN.encode()),
    "PACKED.GZ": gzip.compress(CLEAN.encode()),
    "CAPITALS.TXT": CLEAN,
    "no suffix": CLEAN,
    "日本語 の directory/a b.txt": CLEAN,
    "table.csv": TABLE,
    "EXCEL.CSV": "\ufeff" + TABLE.replace("\n", "\r\n").replace("text", " Text"),
    "table.csv.gz": gzip.compress(TABLE.encode()),
    "rows.jsonl": JSON_LINES,
    "windows.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_yield_same_sentences(workspace, name):
    assert read_sentences(workspace.write(name, FILE_VARIANTS[name])) == LINES


def test_parquet_reads_named_column(workspace):
    pq.write_table(pa.table({"id": range(5), "body": LINES}), workspace.directory / "a.parquet")
    assert read_sentences(workspace.directory / "a.parquet", column="body") == LINES
    with pytest.raises(UserError, match=r"no column 'text'.*body.*data\.column"):
        read_sentences(workspace.directory / "a.parquet")


def test_table_cells_are_read_verbatim(workspace):
    assert read_sentences(workspace.write("a.csv", "text\n007\n1.50\nNA\nTRUE\n")) == [
        "007",
        "1.50",
        "NA",
        "TRUE",
    ]
    assert read_sentences(
        workspace.write("a.tsv", 'id\ttext\n1\t"Oh," he said\n2\t"and\n3\tso\n')
    ) == [
        '"Oh," he said',
        '"and',
        "so",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", CLEAN.encode("latin-1"), r"latin\.txt.*data\.encoding"),
        ("latin.csv", TABLE.encode("latin-1"), r"latin\.csv.*data\.encoding"),
        ("latin.jsonl", '{"text": "café"}'.encode("latin-1"), r"latin\.jsonl.*data\.encoding"),
        ("utf16.txt", "plain words".encode("utf-16-le"), r"utf16\.txt.*data\.encoding"),
        (
            "truncated.txt.gz",
            gzip.compress(make_toy_text(500).encode())[:200],
            r"cannot read.*truncated\.txt\.gz",
        ),
        ("colons.csv", "id:text\n1:a\n", r"data\.separator"),
        ("unquoted.csv", "text\nwell, no\nyes, yes\n", r"cannot read.*unquoted\.csv"),
        ("broken.jsonl", '{"text": "a"}\n{"text": \n', r"cannot read.*broken\.jsonl"),
        ("broken.parquet", "text", r"cannot read.*broken\.parquet"),
        ("empty.txt", "", "contains no text"),
        ("blank.txt", "\n \n", "contains no text"),
        ("short.txt", "one\ntwo\n", "too few sentences"),
    ],
)
def test_unreadable_file_error_reports_cause(workspace, name, content, message):
    with pytest.raises(UserError, match=message):
        load_corpus(workspace.write(name, content))


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_explicit_encoding_is_used(workspace, encoding):
    assert (
        read_sentences(workspace.write("a.txt", CLEAN.encode(encoding)), encoding=encoding) == LINES
    )


def test_file_name_is_not_a_glob_pattern(workspace):
    workspace.write("w1.txt", "wrong")
    assert read_sentences(workspace.write("w[1].txt", "right")) == ["right"]


def test_edit_with_same_size_and_mtime_invalidates_cache(workspace):
    path = workspace.write("a.txt", "aa\nbb\ncc\n")
    assert decode_split(load_corpus(path), "train") == ["aa", "</s>"]
    stat = path.stat()
    path.write_text("zz\nbb\ncc\n")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert decode_split(load_corpus(path), "train") == ["zz", "</s>"]


def test_oversized_source_is_rejected_before_reading(workspace):
    with workspace.write("huge.txt", "").open("wb") as file:
        file.truncate(sources.MAX_SOURCE_BYTES + 1)
    with pytest.raises(UserError, match="the limit is 16"):
        load_source(workspace.directory / "huge.txt")


def test_single_source_is_split_sequentially(workspace):
    lines = make_toy_text(400).splitlines()
    workspace.write("books/b.txt", "\n".join(lines[150:]))
    workspace.write("books/a.txt", "\n".join(lines[:150]))
    workspace.write("books/.hidden.txt", "never")
    corpus = load_corpus(workspace.directory / "books")
    joined = [word for split in ("train", "valid", "test") for word in decode_split(corpus, split)]
    assert joined == [word for line in lines for word in [*line.split(), "</s>"]]
    assert len(corpus.valid) / len(joined) == pytest.approx(0.05, abs=0.01)
    assert tuple(corpus.train.documents) == (0, sum(len(line.split()) + 1 for line in lines[:150]))


def test_hub_dataset_loads_splits(workspace):
    for split, lines in {
        "train": [" = A = \n", "", " a b \n"],
        "validation": ["a"],
        "test": ["b c"],
    }.items():
        workspace.write(
            f"hub/{split}.jsonl", "".join(json.dumps({"text": line}) + "\n" for line in lines)
        )
    splits = HubCorpus(name=str(workspace.directory / "hub")).load_sources()
    corpus = prepare_corpus(
        splits, TextLayout("line", keep_blank_lines=True), Tokenization("whitespace", min_count=1)
    )
    assert decode_split(corpus, "train") == ["=", "A", "=", "</s>", "</s>", "a", "b", "</s>"]
    assert decode_split(corpus, "test") == ["b", "<unk>", "</s>"]
    with pytest.raises(UserError, match="cannot load the data set no/such"):
        HubCorpus(name="no/such").load_sources()


PROSE = """\
Mr. Knightley, a sensible man, was not only a very old
friend of the family. He lived a mile from Highbury.
"Is it so?" said J. Smith, who had walked there in the
rain. "It is!"

A second paragraph begins here, and it too is wrapped
at the same column. It ends.
"""


def test_unit_determines_segmentation(workspace):
    path = workspace.write("prose.txt", PROSE)
    assert read_sentences(path) == [
        "Mr. Knightley, a sensible man, was not only a very old friend of the family.",
        "He lived a mile from Highbury.",
        '"Is it so?" said J. Smith, who had walked there in the rain.',
        '"It is!"',
        "A second paragraph begins here, and it too is wrapped at the same column.",
        "It ends.",
    ]
    assert len(read_sentences(path, "paragraph")) == 2
    assert len(read_sentences(path, "line")) == 6


def test_japanese_is_segmented_and_warns_for_word_tokenizer(workspace):
    wrapped = "\n".join(JAPANESE[start : start + 20] for start in range(0, len(JAPANESE), 20))
    assert read_sentences(workspace.write("a.txt", wrapped)) == [
        f"{sentence}。" for sentence in JAPANESE.split("。")[:-1]
    ]
    path = workspace.write("b.txt", JAPANESE * 10)
    assert "data.tokenizer=char" in get_tokenizer_warning(load_corpus(path))
    assert get_tokenizer_warning(load_corpus(path, tokenizer="char")) is None
    assert get_tokenizer_warning(load_corpus(workspace.corpus)) is None


@pytest.mark.parametrize("unit", ["auto", "paragraph"])
def test_overlong_line_is_split_at_spaces(workspace, unit):
    text = " ".join(f"w{index}" for index in range(30_000))
    pieces = read_sentences(workspace.write("a.txt", text), unit)
    assert " ".join(pieces) == text
    assert max(map(len, pieces)) <= MAX_SENTENCE_CHARACTERS


def test_min_count_and_max_vocab_limit_vocabulary(workspace):
    path = workspace.write("a.txt", "b a c a b a <unk>\n" + "z\n" * 2)
    assert load_corpus(path).codec.vocabulary.words == ["</s>", "<unk>", "a", "b", "c"]
    assert load_corpus(path, min_count=2).codec.vocabulary.words[2:] == ["a", "b"]
    assert decode_split(load_corpus(path, max_vocab=3), "train")[:3] == ["<unk>", "a", "<unk>"]


@pytest.fixture(scope="module", params=["whitespace", "word", "char", "bpe"])
def codec(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("codec") / "a.txt"
    path.write_text(PROSE * 20 + JAPANESE + "\n\n" + PROSE * 5)
    return Codec.from_json(
        json.loads(json.dumps(load_corpus(path, tokenizer=request.param).codec.to_json()))
    )


@pytest.mark.slow
@given(
    st.lists(
        st.text() | st.sampled_from(["He lived a mile", "</s> It", "", " a  mile, he\tlived"]),
        max_size=4,
    )
)
def test_align_and_bulk_encoding_match_encode(codec, texts):
    for text in texts:
        assert [index for _, ids in codec.align(text) for index in ids] == codec.encode(text)
    expected = [index for text in texts for index in [*codec.encode(text), 0]]
    assert codec.encode_all(texts).tolist() == expected
    assert BulkEncoder(codec)(texts * 1000).tolist() == expected * 1000


def test_decode_inverts_encode(codec):
    text = "He lived a mile from Highbury." + " 私は" * codec.tokenizer.is_subword
    expected = text.replace(".", " .") if codec.tokenizer.registered_name == "word" else text
    assert codec.decode(codec.encode(text)) == expected


def test_word_tokenizer_splits_punctuation(workspace):
    codec = load_corpus(workspace.corpus).codec
    tokens = codec.tokenize("Don’t—pay $1,000.50 for well-known <unk>... हिन्दी")
    assert tokens == [
        "don't",
        "—",
        "pay",
        "$",
        "1,000.50",
        "for",
        "well-known",
        "<unk>",
        "...",
        "हिन्दी",
    ]
