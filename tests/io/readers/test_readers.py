import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tp_mtlasso as mtl
from tp_mtlasso.io.readers.arrays import read_arrays, read_numbers
from tp_mtlasso.io.readers.images import read_images
from tp_mtlasso.io.readers.texts import read_texts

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
}


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", [*SAVED, "a.parquet"])
def test_text_is_the_same_however_it_was_saved(name, tmp_path):
    path = saved(tmp_path, name, SAVED.get(name) or TABLE.to_parquet())
    assert sorted(read_texts(path, 99, 0, None)) == sorted(TEXTS)
    assert read_texts(path, 5, 1, None) == read_texts(
        saved(tmp_path, "clean.txt", "\n".join(TEXTS)), 5, 1, None
    )


def test_a_quote_in_tab_separated_text_swallows_no_rows(tmp_path):
    lines = ['"so it begins', "and on it goes", "to its very end"]
    path = saved(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{line}\t0\n" for line in lines))
    assert sorted(read_texts(path, 9, 0, None)) == lines


@pytest.mark.parametrize("columns", [["id", "text"], ["text"]])
def test_semicolons_in_most_texts_are_no_separator(columns, tmp_path):
    texts = [f"one thing on day {n}; then, another" for n in range(30)]
    content = pd.DataFrame({"id": range(30), "text": texts})[columns].to_csv(index=False)
    assert sorted(read_texts(saved(tmp_path, "a.csv", content), 99, 0, None)) == sorted(texts)


def test_two_columns_of_text_must_be_chosen_among(tmp_path):
    path = saved(
        tmp_path, "a.csv", TABLE.assign(reply=[t.upper() for t in TEXTS]).to_csv(index=False)
    )
    with pytest.raises(mtl.DataError, match=r"'Review' and 'reply'.*--column"):
        read_texts(path, 9, 0, None)
    assert set(read_texts(path, 99, 0, "review")) == set(read_texts(path, 99, 0, "2")) == set(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café au lait".encode("cp1252"), "not UTF-8"),
        ("a.txt", "some text".encode("utf-16-le"), "UTF-16"),
        ("a.txt", "\n\n", "no text"),
        ("a.jsonl", '"fine"\n{broken', "Line 2"),
        ("a.csv", "id,text\n1,so far so good\n2,and then, a comma\n3,fine again", "more cells"),
        ("a.csv", "Well, this is the first line\nSo, this is another of them", "more cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,and so on', "unexpected end"),
        ("a.csv", "text,text\nso far so good,as far as it goes", "--column"),
        ("a.parquet", "nothing", "Cannot read"),
    ],
)
def test_text_that_cannot_be_read_names_the_cause(name, content, cause, tmp_path):
    with pytest.raises(mtl.DataError, match=cause):
        read_texts(saved(tmp_path, name, content), 9, 0, None)


def test_images_are_as_a_viewer_shows_them_and_other_files_are_passed_over(tmp_path):
    grey = Image.fromarray(np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4))
    (tmp_path / "cats").mkdir()
    grey.save(tmp_path / "cats/grey.PNG")
    grey.convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    (exif := Image.Exif())[0x0112] = 6
    grey.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    for stray in ("notes.txt", ".DS_Store", "._alpha.png", "broken.jpg"):
        saved(tmp_path, stray, "no image")
    with pytest.warns(mtl.MTLassoWarning, match="broken.jpg"):
        images = [image.tobytes() for image in read_images(tmp_path, 9, 0)]
    assert images == [grey.convert("RGB").tobytes()] * 4


def test_arrays_are_sampled_by_row_and_chosen_by_name(tmp_path):
    x = np.arange(40.0).reshape(20, 2)
    np.savez(path := tmp_path / "a.npz", pixels=x, mask=-x, y=x[:, 0])
    found = read_arrays(path, 5, 0, None, ["pixels", "mask"])
    assert found["pixels"].equal(-found["mask"]) and len(found["pixels"].unique()) == 10
    assert read_arrays(path, 5, 0, "Pixels", ["x"]).equal(found["pixels"])
    with pytest.raises(mtl.DataError, match="--column"):
        read_arrays(path, 5, 0, None, ["x"])
    np.save(tmp_path / "a.npy", np.array([{}], dtype=object))
    with pytest.raises(mtl.DataError, match="plain arrays"):
        read_arrays(tmp_path / "a.npy", 5, 0, None, ["x"])


def test_a_table_of_numbers_is_read_with_or_without_a_header(tmp_path):
    for content in ("1.5,2\n3,4", "Readings\na;b\n1.5;2\n\n3;4", ",0,1\n0,1.5,2\n1,3,4"):
        assert sorted(read_numbers(saved(tmp_path, "a.csv", content), 9, 0).tolist()) == [
            [1.5, 2],
            [3, 4],
        ]
    with pytest.raises(mtl.DataError, match="'1,5'"):
        read_numbers(saved(tmp_path, "a.csv", "a;b\n1,5;2\n3;4"), 9, 0)
