"""The tutorial's labelled sentences are never among those that it prunes on."""

import csv

from examples import reviews


def test_each_review_is_on_one_line_of_exactly_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(reviews, "LABELLED_COUNT", 1)
    table = 'category,text\nplot,A story.\nfresh,"Good,\n fun."\nrotten,Dull.\nrotten,Dull.\n'
    reviews.write_files(table, texts := tmp_path / "a.txt", labelled := tmp_path / "b.csv")
    (row,) = csv.DictReader(labelled.read_text().splitlines())
    assert sorted([*texts.read_text().splitlines(), row["text"]]) == ["Dull.", "Good, fun."]
    assert row["label"] == ("NEGATIVE" if row["text"] == "Dull." else "POSITIVE")
