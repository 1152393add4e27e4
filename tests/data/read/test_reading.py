import csv
import gzip
import json
import random
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import processors

from accel_ext.data import DataError, Encoder, open_dataset
from accel_ext.data.read import readers
from accel_ext.data.store import tokenizing
from tests.data.support import CLEAN_ROWS, CLEAN_TEXT, ODD_FILES, exchange, write_jsonl


@pytest.mark.parametrize("name", ["clean.txt", "bom.txt", "crlf.txt", "UPPER.TXT"])
def test_a_text_file_is_one_document(name, read, as_documents):
    assert read(ODD_FILES / name) == as_documents([CLEAN_TEXT])


@pytest.mark.parametrize("name", ["clean.jsonl", "semicolon.csv", "comma.csv", "tabs.tsv", "array.json"])
def test_each_row_of_a_table_ends_with_eos(name, read, as_documents, tally):
    assert read(ODD_FILES / name) == as_documents(CLEAN_ROWS)
    assert tally.remarks() == []


def test_blank_rows_are_skipped_and_counted(read, as_documents, tally):
    path = ODD_FILES / "null-and-blank.jsonl"
    assert read(path) == as_documents(CLEAN_ROWS)
    assert tally.remarks() == [f"skipped 2 rows with no text (first: {path}, line 6)"]


def test_options_settle_the_column_and_the_encoding(read, as_documents):
    assert read(ODD_FILES / "id-content.csv", text_column="Content") == as_documents(CLEAN_ROWS)
    latin = (ODD_FILES / "latin1.txt").read_text("latin-1")
    assert read(ODD_FILES / "latin1.txt", encoding="latin-1") == as_documents([latin])


def test_none_and_na_stay_text(read, as_documents):
    assert read(ODD_FILES / "none-as-text.csv") == as_documents([*CLEAN_ROWS, "None", "NA"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("latin1.txt", "is not utf-8 text; pass its --encoding"),
        ("broken-line.jsonl", "line 17: the record here is not valid JSON"),
        ("empty.txt", "is empty"),
        ("id-content.csv", "choose one of ['id', 'content'] with --text_column"),
        ("missing.txt", "no such file"),
    ],
)
def test_a_bad_sample_file_gets_one_line(name, words, read):
    with pytest.raises(DataError) as caught:
        read(ODD_FILES / name)
    message = str(caught.value)
    assert name in message and words in message and "\n" not in message


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"id,text\n1,one\n2,two, three\n", "line 3: has 3 cells"),
        ("a.csv", b'id,text\n1,"never closed\n2,two\n', "line 2: broken quoting"),
        ("a.csv", b"text,text\none,two\n", "two columns are named 'text'"),
        ("a.csv", b"Text,TEXT\none,two\n", "look alike"),
        ("a.csv", b"id,text\n", "is empty"),
        ("a.json", b'[{"text": "one"},\n', "never closed"),
        ("a.jsonl", b'{"text": "one"}\n{"text": 1.50}\n', "line 2: 'text' holds float"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "half a character"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "line 1"),
        ("a.jsonl", b'{"messages": [{"who": "human", "said": "hi"}]}\n', 'each message needs a "role"'),
        ("a.jsonl", b'{"text": "one"}\n{"prompt": "a", "completion": "b"}\n', "line 2: plain text and chat are mixed"),
        ("a.txt", "hello".encode("utf-16-le"), "NUL characters"),
        ("a.txt.gz", gzip.compress(b"hello there" * 99)[:-9], "cannot be read"),
        ("a.parquet", b"not parquet", "cannot be read"),
        ("a.docx", b"PK", "unknown file type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_name_the_cause(name, content, words, read, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=words):
        read(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        "Survey export\n\nid;text\n1;one, two\n;\n2;007\n",
        "sep=;\nid;text\n1;one, two\n2;007\n",
        "text\none, two\n007",
        'id, text\n1, "one, two"\n2, 007\n',
        'id, Text \n1,"one, two",,\nid, Text \n2,007\n',
    ],
)
def test_tables_as_spreadsheets_save_them(content, read, as_documents, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    assert read(tmp_path / "a.csv") == as_documents(["one, two", "007"])


@pytest.mark.parametrize("seed", range(8))
def test_any_text_survives_every_format(seed, read, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_READ_CHARS", 16)  # Records now straddle the reads.
    rng = random.Random(seed)
    words = [
        '"',
        ",",
        ";",
        "\t",
        "\n",
        "\\",
        "None",
        "NaN",
        "1e3",
        "2024-01-02",
        "é",
        "漢",
        "😀",
        " ",
        "[",
        "}",
        "\u2028",
    ]
    texts = ["".join(rng.choices(words, k=rng.randrange(12))) + rng.choice(["007", "null", "true"]) for _ in range(30)]
    rows = [{"id": index, "text": text, "ok": True} for index, text in enumerate(texts)]
    write_jsonl(tmp_path / "a.jsonl", rows)
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=seed or None, ensure_ascii=False), encoding="utf-8-sig")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=",;\t|"[seed % 4])
        writer.writeheader()
        writer.writerows(rows)
    for path in list(tmp_path.iterdir()):
        zipped = path.with_name(path.name + ".gz")
        zipped.write_bytes(gzip.compress(path.read_bytes()))
        for file in (path, zipped):
            assert tokenizer.decode(read(file)).split("<|eos|>") == [*texts, ""], file.name


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '{"text": "%s"}'), ("a.csv", "text\n%s")])
def test_a_long_record_is_read_up_to_the_limit(name, form, read, tokenizer, tmp_path, monkeypatch):
    limit = csv.field_size_limit()
    (tmp_path / name).write_text(form % ("word " * 40_000))
    assert tokenizer.decode(read(tmp_path / name)) == "word " * 40_000 + "<|eos|>"
    assert csv.field_size_limit() == limit
    monkeypatch.setattr(readers, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(DataError, match="over 1,000 characters"):
        read(tmp_path / name)


def test_cutting_a_large_file_changes_no_token(read, as_documents, monkeypatch):
    monkeypatch.setattr(readers, "_READ_CHARS", 333)
    monkeypatch.setattr(tokenizing, "_PIECE_CHARS", 50)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARS", 700)
    assert read(ODD_FILES / "crlf.txt") == as_documents([CLEAN_TEXT])


def test_folders_and_globs(read, as_documents, tally, tmp_path):
    folder = tmp_path / "notes [old]"
    files = {"b.txt": "two", "a.txt": "one", "sub/c.md": "three", "sub/none.txt": " \n"}
    for name, text in (files | {".hidden/d.txt": "no", "README.md": "no", "photo.jpg": "no"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    assert read(folder, folder / "a.txt") == as_documents(["one", "two", "three", "one"])
    assert tally.counts == {"other_files": 2, "empty_files": 1}
    assert read(tmp_path / "notes*" / "*.txt") == as_documents(["one", "two"])


def test_line_breaks_can_be_removed(read, as_documents):
    assert read(ODD_FILES / "crlf.txt", keep_linebreaks=False) == as_documents([CLEAN_TEXT.replace("\n", "")])


def test_special_token_look_alikes_are_text_unless_asked(read, tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("one<|eos|>two")
    tokens = read(tmp_path / "a.txt")
    assert tokens.count(tokenizer.eos_token_id) == 1 and tokenizer.decode(tokens[:-1]) == "one<|eos|>two"
    assert read(tmp_path / "a.txt", parse_special_tokens=True).count(tokenizer.eos_token_id) == 2


def test_documents_start_with_bos_if_the_tokenizer_adds_one(read, tokenizer, as_documents):
    tokenizer.bos_token = "<|start|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", tokenizer.bos_token_id)]
    )
    tokens = read(ODD_FILES / "clean.jsonl")
    assert tokens == as_documents(CLEAN_ROWS) and tokens.count(tokenizer.bos_token_id) == len(CLEAN_ROWS)


def test_messages_in_a_csv_cell_equal_messages_in_json(read, tmp_path):
    record = exchange("Why?", "Because, I said so.")
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["Messages"], [json.dumps(record["messages"])]])
    assert read(tmp_path / "a.csv") == read(write_jsonl(tmp_path / "a.jsonl", [record]))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_set_gives_its_splits(streaming, tokenizer, as_documents, tally, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    shutil.copy(ODD_FILES / "clean.jsonl", folder / "train.jsonl")
    write_jsonl(folder / "validation.jsonl", [{"text": "held out"}])
    sources = open_dataset(str(folder), streaming=streaming)
    tokens = [[int(t) for part in Encoder(tokenizer, 64).encode(source, tally) for t in part] for source in sources]
    assert tokens == [as_documents(CLEAN_ROWS), as_documents(["held out"])]
