"""The rule of `make lint` against untyped dicts between modules."""

import runpy

import pytest


@pytest.mark.parametrize(
    ("source", "refused"),
    [
        ("def figures() -> dict[str, Any]: ...", True),
        ("def show(rows: list[Mapping[str, Any]]) -> None: ...", True),
        ("Json = dict[str, Any]", True),
        ("class Run:\n  def __init__(self):\n    self.summary: dict[str, Any] = {}", True),
        ("def _own() -> dict[str, Any]: ...", False),
        ("def figures() -> dict[str, float]:\n  found: dict[str, Any] = {}", False),
    ],
)
def test_only_what_leaves_a_module_is_refused(source, refused, tmp_path, pytestconfig):
    (tmp_path / "module.py").write_text(source)
    main = runpy.run_path(str(pytestconfig.rootpath / ".ci/untyped_dicts.py"))["main"]
    assert main(str(tmp_path)) == refused
