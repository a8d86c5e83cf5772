"""Files of rows give the same texts however they were saved, and never lose a row in silence."""

import json
import time
from contextlib import nullcontext
from dataclasses import replace

import pandas as pd
import pytest

import tp_mtlasso as mtl
from tp_mtlasso.io.readers import sampling
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.readers.tables import database
from tp_mtlasso.io.readers.texts import read_texts
from tp_mtlasso.io.readers.tuning import TUNING

pytestmark = pytest.mark.filterwarnings("error::tp_mtlasso.errors.MTLassoWarning")

TEXTS = [
    f'{"so, " * (n % 2)}this is the "café" of day {n}{"; yes" * (n % 3 == 0)}' for n in range(20)
]
TABLE = pd.DataFrame({"id": range(20), "Review": TEXTS, "label": ["very good", "very bad"] * 10})
SAVED = {
    "a.TXT": "\ufeff" + "\r\n\r\n".join(f" {text}" for text in TEXTS),
    "a.jsonl": TABLE.to_json(orient="records", lines=True) + "\n",
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "a.csv": TABLE.to_csv(index=False),
    "titled.CSV": "\ufeffReviews of May;;\r\n;;\r\n"
    + TABLE.to_csv(index=False, sep=";").replace("\n", "\n\n"),
    "hinted.csv": "sep=;\nAll reviews\n" + TABLE.to_csv(sep=";"),
    "one.csv": "The reviews of May\n" + TABLE["Review"].to_csv(index=False),
    "dated.csv": "Export, 2024\n"
    + TABLE[["id", "Review"]]
    .rename(columns={"Review": "what our guests had to say"})
    .to_csv(index=False),
    "chat.jsonl": "\n".join(
        json.dumps({"id": f"a{n}", "messages": [{"content": t}]}) for n, t in enumerate(TEXTS)
    ),
    "grouped.csv": "key,words,\n" + TABLE.to_csv(index=False).replace("is the", "is\xa0the"),
    "a.tsv": TABLE.to_csv(index=False, sep="\t"),
    "bare.tsv": "".join(f"{text}\t1\n" for text in TEXTS),
    "bare.csv": TABLE[["Review", "label"]].to_csv(index=False, header=False, sep=";"),
    "bars.csv": TABLE.to_csv(sep="|", lineterminator="\r"),
    "commas.tsv": TABLE.to_csv(),
    "trailing.csv": "id,Review\n" + TABLE[["Review"]].to_csv(header=False, lineterminator=",\n"),
    "escaped.csv": TABLE.to_csv(doublequote=False, escapechar="\\", quoting=1),
    "joined.csv": "".join("\ufeff" + part.to_csv(index=False) for part in (TABLE[:9], TABLE[9:])),
    "array.json": TABLE.to_json(orient="records", indent=2),
    "columns.json": TABLE.to_json(),
    "split.json": TABLE.to_json(orient="split"),
    "lists.json": json.dumps(TABLE.to_dict("list")),
    "lines.json": TABLE.to_json(orient="records", lines=True),
    "sharegpt.jsonl": "\n".join(
        json.dumps({"id": f"identity_{n}", "conversations": [{"from": "human", "value": t}]})
        for n, t in enumerate(TEXTS)
    ),
    "a.parquet": TABLE.assign(when=pd.Timestamp("2024-05-01", tz="UTC").date()).to_parquet(),
}
TITLED = ("titled.CSV", "hinted.csv", "one.csv", "dated.csv", "grouped.csv")


def texts(path, **options):
    return [record.values[0] for record in read_texts(DataRequest(path, **options), "text")]


@pytest.mark.parametrize("name", SAVED)
def test_text_is_the_same_however_it_was_saved(name, save):
    with pytest.warns(mtl.MTLassoWarning, match="titles") if name in TITLED else nullcontext():
        found = texts(save(name, SAVED[name]), seed=1)
    assert sorted(found) == sorted(TEXTS)
    assert found == texts(save("clean.txt", "\n".join(TEXTS)), seed=1) != TEXTS


@pytest.mark.parametrize("quoted", [{3: '" {}', 250: '{} "'}, {0: '"{}'}, {299: '"{}'}])
def test_stray_quotes_in_tab_separated_text_swallow_no_rows(quoted, save):
    lines = [quoted.get(n, "{}").format(f"text of row {n}") for n in range(300)]
    path = save("a.tsv", "id\ttext\n" + "".join(f"{n}\t{t}\n" for n, t in enumerate(lines)))
    assert sorted(texts(path)) == sorted(lines)


@pytest.mark.parametrize("start", ["1,", ""])
def test_stray_quotes_that_join_rows_of_a_csv_file_get_a_warning(start, save):
    lines = ["so far", '"it begins', "and goes on", 'to its end"', "and more"]
    content = "n," * bool(start) + "text\n" + "".join(f"{start}{line}\n" for line in lines)
    with pytest.warns(mtl.MTLassoWarning, match="join 3 lines"):
        texts(save("a.csv", content))


@pytest.mark.parametrize("separator", ",;\t")
def test_cells_may_span_lines_and_begin_with_apostrophes_or_hashes(separator, save):
    cells = ["'tis the first", "# of the boys'", "two lines,\n\nor three", "a\tb; c, d"] * 3
    content = pd.DataFrame({"text": cells, "label": 1}).to_csv(index=False, sep=separator)
    assert sorted(texts(save("a.csv", content))) == sorted(cells)


@pytest.mark.parametrize("columns", [["id", "text"], ["text"]])
def test_semicolons_in_most_texts_are_no_separator(columns, save):
    cells = [f"one thing on day {n}; then, another" for n in range(30)]
    content = pd.DataFrame({"id": range(30), "text": cells})[columns].to_csv(index=False)
    assert sorted(texts(save("a.csv", content))) == sorted(cells)


@pytest.mark.parametrize("name", ["a[1]", "a*", "a?", 'it\'s "a"', "a\\[1]", "label=7/a"])
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_path_means_that_one_file(name, form, save):
    def write(stem, text):
        table = pd.DataFrame({"text": [text], "label": ["own"]})
        return save(f"{stem}.{form}", getattr(table, f"to_{form}")(index=False))

    write("a1", "another file")
    request = DataRequest(write(name, "this file"), needs_labels=True)
    assert list(read_texts(request, "text")) == [Record(("this file",), "own")]


def test_duckdb_may_neither_install_nor_load_extensions(tmp_path):
    with database._connect(tmp_path) as (connection, _):
        for setting in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert connection.execute("SELECT current_setting(?)", [setting]).fetchone() == (False,)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café au lait".encode("cp1252"), "not UTF-8"),
        ("a.csv", "text\ncafé au lait".encode("cp1252"), "not UTF-8"),
        ("a.txt", "some text".encode("utf-16-le"), "UTF-16"),
        ("a.txt", "\n\n", "no text"),
        ("a.csv", "", "no text"),
        ("a.jsonl", '"fine"\n{broken', "Line 2"),
        ("a.json", '{"text": "alone"}', "no list of samples"),
        ("a.csv", "id,text\n1,so far so good\n2,and then, a comma\n3,fine again", "more cells"),
        ("a.csv", "id,text\n1,so far so good\n2,fine again\n3,and then, a comma", "more cells"),
        ("a.csv", "id,text\n" + "1,so far\n" * 300 + "2,a, b, c, d, e", "more cells"),
        ("a.csv", "Well, this is the first line\nSo, this is another of them", "more cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,and so on', "not closed"),
        ("a.csv", "text,text\nso far so good,as far as it goes", "--column"),
        ("a.tsv", "so far it is good\tas far as it goes", "--column.*No header was found"),
        ("a.csv", "id,key,label\na1,k_1,yes\na2,k_2,no", "no column of text"),
        ("a.parquet", "nothing", "Cannot read"),
        ("a.xlsx", "nothing", "none of the formats"),
        ("a.jsonl", "[" * 33 + "]" * 33, "Line 1.*limit of 32 levels"),
        ("a.json", '{"a":' * 100_000, "limit of 32 levels"),
        ("a.txt", "fine\n" + "a" * 16_000_001, "Line 2.*limit of 16,000,000"),
        ("a.csv", "1," * 50_001, "limit of 50,000 columns"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_text_that_cannot_be_read_names_the_cause(name, content, cause, save):
    with pytest.raises(mtl.DataError, match=cause):
        texts(save(name, content))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv"])
def test_a_padded_line_is_read_in_linear_time(name, save):
    lines = ["Total" + " " * 1_000_000 + "12", "a" + "." * 500_000 + " " * 500_000 + "1", "so on"]
    start = time.process_time()
    assert sorted(texts(save(name, "\n".join(lines)))) == sorted(lines)
    assert time.process_time() - start < 5


def test_a_shuffle_through_a_scratch_file_is_complete_and_fair(monkeypatch):
    monkeypatch.setattr(sampling, "TUNING", replace(TUNING, shuffle_memory_bytes=100))
    records = [Record((n,)) for n in range(2000)]
    first, second = ([r.values[0] for r in sampling.shuffle_records(records, s)] for s in (0, 1))
    assert sorted(first) == list(range(2000)) and first != second
    assert {n // 200 for n in first[:100]} == set(range(10))
