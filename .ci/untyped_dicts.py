"""Fails where a module hands out or takes in a dict of `Any`, which `mypy --strict` cannot check.

Such a dict needs a Struct, or one of the two names in llm_users/datatypes/untyped.py. Local variables and
private functions stay inside their module, so they are not looked at.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ALLOWED = "untyped.py"
UNTYPED = re.compile(r"\b(dict|defaultdict|Mapping|MutableMapping)\[str, (Any|object)\]")


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def public_types(node: ast.AST, in_function: bool = False) -> Iterator[ast.AST]:
    """The annotations of public functions and attributes, and everything that may be a type alias."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            if not (in_function or is_private(child.name)):
                yield from filter(None, (child.args, child.returns))
            yield from public_types(child, in_function=True)
        elif isinstance(child, ast.AnnAssign):
            is_local = in_function and isinstance(child.target, ast.Name)
            if not (is_local or is_private(ast.unparse(child.target).rpartition(".")[2])):
                yield child.annotation
        elif isinstance(child, ast.Assign):
            if not in_function:
                yield child.value
        elif not (isinstance(child, ast.ClassDef) and is_private(child.name)):
            yield from public_types(child, in_function)


def main(package: str) -> int:
    found = [
        f"{path}:{next(each.lineno for each in ast.walk(node) if hasattr(each, 'lineno'))}: {match[0]}"
        for path in sorted(Path(package).rglob("*.py"))
        if path.name != ALLOWED
        for node in public_types(ast.parse(path.read_text("utf-8")))
        if (match := UNTYPED.search(ast.unparse(node)))
    ]
    for line in found:
        print(f"{line} crosses a module's border. Use a Struct, WireObject or UserData.")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
