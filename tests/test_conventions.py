"""The rules of CONTRIBUTING.md that neither ruff nor import-linter checks."""

import ast
from collections import defaultdict

from llm_foundry.shared.dispatcher import DOMAINS

from helpers import ROOT, main

SOURCE = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes())
    for domain in (*DOMAINS, "shared")
    for path in (ROOT / domain).rglob("*.py")
}
CLASSES = [
    (path, node)
    for path, module in SOURCE.items()
    for node in module.body
    if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
]


def test_every_public_class_has_a_docstring():
    assert len(CLASSES) > 100
    assert not [f"{path}: {node.name}" for path, node in CLASSES if not ast.get_docstring(node)]


def test_no_two_public_classes_share_a_name():
    places = defaultdict(list)
    for path, node in CLASSES:
        places[node.name].append(path)
    assert not {name: paths for name, paths in places.items() if len(paths) > 1}


def test_the_product_imports_nothing_of_unittest():
    for path, module in SOURCE.items():
        imports = [ast.unparse(node) for node in ast.walk(module) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert not [line for line in imports if "unittest" in line], path


if __name__ == "__main__":
    main(__file__)
