def test_the_quickstart_keeps_the_accuracy_that_magnitude_loses(example, tmp_path, capsys):
    example("quickstart").main(tolerance=0.1, epochs=5, path=tmp_path / "slim.onnx")
    printed = capsys.readouterr().out
    lines = (line.split() for line in printed.splitlines() if line.endswith("%") or "%  " in line)
    rows = {name: cells for name, *cells in lines}
    accuracy = {name: float(row[2].rstrip("%")) for name, row in rows.items()}
    assert rows["tp-mtlasso"][:2] == rows["magnitude"][:2] != rows["dense"][:2]
    assert accuracy["tp-mtlasso"] > max(accuracy["dense"] - 2, accuracy["magnitude"])
    assert printed.count("passed") == 2
