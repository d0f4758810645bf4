import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[3]
SOURCES = [
    path
    for folder in (
        "controller/fibmirror",
        "controller/tests/double",
        "linux-ref",
        "mininet",
        "p4src",
    )
    for path in sorted((ROOT / folder).rglob("*.py"))
    if path.parent.name != "tests"
]
# OpenAPI names the API's schemas after these classes.
SCHEMAS = ("report/answers.py", "report/shapes.py", "provision/specs.py", "tenants/specs.py")


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in SOURCES:
        if not str(path).endswith(SCHEMAS):
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    places[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert len(places) > 100
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
