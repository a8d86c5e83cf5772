"""The package's imports point one way, and its folders stay small."""

import ast
import graphlib
import itertools
import re
import subprocess
import sys
from pathlib import Path

import tp_mtlasso as mtl

PACKAGE = Path(mtl.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
    if path.name != "__init__.py"
}
TABLE = (Path(__file__).parents[1] / "docs" / "code.md").read_text("utf-8").split("## Folders")[1]
PLACES = re.findall(r"^\| `([\w/]+?)(?:/|\.py)`", TABLE.split("\n## ")[0], re.M)
ORDER = [place.replace("/", ".") for place in PLACES]


def imported(tree):
    """Dotted names, down to the thing that is imported."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def own_imports(tree):
    names = {name.removeprefix("tp_mtlasso.") for name in imported(tree)}
    return (names | {name.rpartition(".")[0] for name in names}) & FILES.keys()


def level(name):
    """The table's row for a file: that of the deepest folder which holds it."""
    return ORDER.index(max((row for row in ORDER if f"{name}.".startswith(f"{row}.")), key=len))


def test_a_folder_imports_only_those_before_it_in_the_docs():
    pairs = [(name, other) for name, tree in FILES.items() for other in own_imports(tree)]
    assert len(pairs) > len(FILES)
    assert [(name, other) for name, other in pairs if level(other) > level(name)] == []


def test_the_rows_of_one_package_stand_together_in_the_docs():
    packages = [package for package, _ in itertools.groupby(row.split(".")[0] for row in ORDER)]
    assert len(packages) == len(set(packages))


def test_no_files_import_each_other():
    graph = {name: own_imports(tree) for name, tree in FILES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_a_folder_holds_about_a_dozen_files_at_most():
    folders = [name.rpartition(".")[0] for name in FILES]
    assert {folder for folder in folders if folders.count(folder) > 13} == set()


def test_the_maths_knows_no_modules():
    maths = [tree for name, tree in FILES.items() if name.startswith("numerics.")]
    assert maths and not any(
        name.startswith("torch.nn") for tree in maths for name in imported(tree)
    )


def test_private_names_of_other_packages_stand_in_compat_alone():
    def private(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
                yield from re.findall(r"^_[^_].*", node.attr)
        yield from (name for name in imported(tree) if re.search(r"\._[^_]", name))

    found = {name: set(private(tree)) for name, tree in FILES.items()}
    assert found.pop("utils.compat")
    own = {
        getattr(node, "name", None) or node.attr
        for tree in map(FILES.get, found)
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self")
    }
    assert {name: names - own for name, names in found.items() if names - own} == {}


def test_heavy_packages_load_on_first_use():
    script = (
        "import sys, tp_mtlasso; tp_mtlasso.solve([[1.0, 2.0]], [1.0], 0);"
        "print(*(n for n in sys.modules if n.startswith(('cvxpy', 'onnx', 'matplotlib'))))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_no_tensor_is_made_on_whatever_the_default_device_is():
    factory = re.compile(r"torch\.(arange|zeros|ones|empty|full|eye|linspace|tensor|rand[a-z]*)")
    calls = [n for tree in FILES.values() for n in ast.walk(tree) if isinstance(n, ast.Call)]
    made = [ast.unparse(call) for call in calls if factory.fullmatch(ast.unparse(call.func))]
    assert made and [call for call in made if "device=" not in call] == []
