"""Tables and arrays give the model's inputs, without their headers, ids or labels."""

import io
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import tp_mtlasso as mtl
from tp_mtlasso.io.readers.arrays import read_arrays, read_numbers
from tp_mtlasso.io.readers.records import DataRequest

pytestmark = pytest.mark.filterwarnings("error::tp_mtlasso.errors.MTLassoWarning")
X = np.random.default_rng(0).normal(size=(30, 4)).round(3)
FRAME = pd.DataFrame(X, columns=list("abcd"))


def savetxt(**options):
    np.savetxt(buffer := io.StringIO(), X, **options)
    return buffer.getvalue()


def numbers(path, features=None, **options):
    records = read_numbers(DataRequest(path, **options), features)
    return sorted(record.values[0].tolist() for record in records)


def rows_of(array):
    return sorted(np.asarray(array, dtype=np.float32).tolist())


SAVED = {
    "savetxt.txt": savetxt(),
    "aligned.csv": savetxt(fmt="%9.3f", header="a b c d"),
    "bare.csv": savetxt(delimiter=","),
    "commas.csv": FRAME.to_csv(index=False, sep=";", decimal=","),
    "bare_commas.csv": FRAME.to_csv(index=False, header=False, sep=";", decimal=","),
    "quoted_commas.csv": FRAME.to_csv(index=False, decimal=","),
    "index.csv": FRAME.sample(frac=1, random_state=0).to_csv(),
    "bare_index.csv": FRAME.to_csv(header=False),
    "unnamed.csv": pd.DataFrame(X).to_csv(),
    "numbered.tsv": pd.DataFrame(X).to_csv(index=False, sep="\t"),
    "ids.csv": FRAME.assign(**{"Unnamed: 0": 3, "PassengerId": 7, "Label": 1}).to_csv(index=False),
    "mixed_header.csv": pd.DataFrame(X, columns=[9, 8, 5, 1]).assign(y=1).to_csv(index=False),
    "vectors.jsonl": "\n".join(json.dumps({"id": 5, "x": x, "y": 1}) for x in X.tolist()),
    "vectors.json": json.dumps(X.tolist()),
    "vectors.csv": pd.DataFrame({"x": X.tolist()}).to_csv(index=False),
    "a.parquet": FRAME.sample(frac=1, random_state=0).to_parquet(),
    "decimals.parquet": FRAME.map(lambda x: Decimal(str(x))).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_numbers_are_the_same_however_they_were_saved(name, save):
    assert numbers(save(name, SAVED[name])) == rows_of(X)


@pytest.mark.parametrize("header", ["900,902,904,906", "2019,2020,2022,2021", "0.5,1.0,1.5,2.0"])
def test_a_header_of_numbers_is_no_sample(header, save):
    with pytest.warns(mtl.MTLassoWarning, match="taken for the header"):
        found = numbers(save("a.csv", savetxt(delimiter=",", header=header, comments="")))
    assert found == rows_of(X)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5,2\n3,4", [[1.5, 2], [3, 4]]),
        (",0,1\n0,1.5,2\n1,3,4", [[1.5, 2], [3, 4]]),
        ("a,b\n1.5,True\n3,FALSE", [[1.5, 1], [3, 0]]),
        ("a\n1,5\n3", [[1.5], [3]]),
        ("a;b\n1.234,5;1.500\n3;4", [[3, 4], [1234.5, 1500]]),
        ('a,b\n"1,500",0.5\n3,4', [[3, 4], [1500, 0.5]]),
        ("x,y,z\n1,2,3", [[1, 2, 3]]),
        ("0,0,0,0\n" + savetxt(delimiter=","), rows_of([[0] * 4, *X])),
    ],
    ids=range(8),
)
def test_numbers_may_be_spelled_in_several_ways(content, expected, save):
    assert numbers(save("a.csv", content)) == expected


def test_a_title_above_numbers_is_left_out_with_a_warning(save):
    with pytest.warns(mtl.MTLassoWarning, match="'Readings'"):
        assert numbers(save("a.csv", "Readings\na;b\n1.5;2\n\n3;4")) == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "features", "cause"),
    [
        ("a;b\n1,500;2\n3;4", None, "may mean 1500 or 1.5"),
        ("a,b\n1,\n3,4", None, "'b'.*row 1.*Fill it in"),
        ("1,2\n3,4\n5,oops\n" + "7,8\n" * 9, None, "'oops' in row 3"),
        ("a,kind\n1,cat\n3,dog", None, "'cat'.*--label-column"),
        ("a,colour,price\n1,red,5\n3,blue,4", 2, "'red'.*--column"),
        ("x,y\n1,2\n3,4", None, "input or the label"),
        ("1,2,0\n3,4,1", 2, "takes 2 numbers.*--label-column.*No header was found"),
        ("id,a\n1,2\n3,4", 2, "takes 2 numbers.*--column"),
        ('a\n"[1, 2]"\n"[1, 2, 3]"', None, "Row 2.*shape"),
    ],
)
def test_an_unclear_table_names_the_cause_and_the_remedy(content, features, cause, save):
    with pytest.raises(mtl.DataError, match=cause):
        numbers(save("a.csv", content), features)


def test_columns_are_chosen_by_name_or_by_the_number_of_features(save):
    path = save("a.csv", FRAME.assign(species="iris").to_csv(index=False))
    assert numbers(path, 4) == numbers(path, label_column="species") == rows_of(X)
    assert numbers(path, columns=("D", "1-2")) == rows_of(X[:, [3, 0, 1]])
    path = save("a.csv", "x,y\n1,2")
    assert (numbers(path, 1), numbers(path, 2)) == ([[1]], [[1, 2]])


def test_each_label_stays_with_its_row(save, tmp_path):
    np.savez(tmp_path / "a.npz", X=X, y=X[:, 0])
    np.save(tmp_path / "a.npy", np.c_[X, X[:, 0]])
    table = save("a.csv", FRAME.assign(target=X[:, 0]).to_csv(sep=";", decimal=","))
    for records in (
        read_numbers(DataRequest(table, needs_labels=True)),
        read_arrays(DataRequest(tmp_path / "a.npz", needs_labels=True), ["input"]),
        read_arrays(DataRequest(tmp_path / "a.npy", label_column="5"), ["input"]),
    ):
        found = [[*record.values[0].tolist(), float(record.label)] for record in records]
        assert rows_of(found) == rows_of(np.c_[X, X[:, 0]])


def test_arrays_are_shuffled_by_row_and_chosen_by_name(tmp_path):
    def read(arguments, *columns):
        return [r.values[0] for r in read_arrays(DataRequest(path, columns=columns), arguments)]

    np.savez(path := tmp_path / "a.npz", pixels=X, mask=-X, y=X[:, 0])
    found = read(["pixels", "mask"])
    assert all(sample["pixels"].equal(-sample["mask"]) for sample in found)
    pixels = [sample["pixels"].tolist() for sample in found]
    assert sorted(pixels) == rows_of(X) and pixels != X.astype(np.float32).tolist()
    assert [sample.tolist() for sample in read(["x"], "Pixels")] == pixels
    assert [sample["b"].tolist() for sample in read(["a", "b"], "mask", "pixels")] == pixels
    with pytest.raises(mtl.DataError, match="--column"):
        read(["x"])
    np.save(path := tmp_path / "a.npy", np.array([{}], dtype=object))
    with pytest.raises(mtl.DataError, match="plain arrays"):
        read(["x"])


def test_a_row_of_totals_and_rows_without_labels_are_left_out_with_a_warning(save):
    with pytest.warns(mtl.MTLassoWarning, match="'Total'"):
        assert numbers(save("a.csv", "id,a,b\n1,5,6\n2,7,8\nTotal,12,14")) == [[5, 6], [7, 8]]
    with pytest.warns(mtl.MTLassoWarning, match=r"2 rows.*lack a label"):
        assert numbers(save("a.csv", "a,label\n1,\n2,N/A\n3,none"), needs_labels=True) == [[3]]
    with pytest.raises(mtl.DataError, match=r"'label'.*is empty"):
        numbers(save("a.csv", "a,label\n1,\n2,"), needs_labels=True)
