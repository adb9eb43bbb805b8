import re

import pytest

from prime_megatron.cli import main
from tests.ranks import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("index", range(3))
def test_verls_scripts_plan_and_fit_with_no_idle_key(index, tmp_path, capsys):
    (tmp_path / "a.yaml").write_text(re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/verl.md").read_text())[index])
    assert main(["plan", str(tmp_path / "a.yaml")]) == 0
    out, err = capsys.readouterr()
    assert "\nFits: " in out and not err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_the_files_and_make_targets_that_contributing_names_exist():
    names = re.findall(r"`([^`]+)`", (ROOT / "CONTRIBUTING.md").read_text())
    paths = [name for name in names if re.fullmatch(r"[\w.-]+/[\w./-]*", name)]
    assert (
        paths
        and [path for path in paths if not any((ROOT / at / path).exists() for at in ("", "prime_megatron"))] == []
    )
    folders = {f"{path.parent.name}/" for path in ROOT.glob("prime_megatron/*/__init__.py")}
    assert folders - set(paths) == set()
    targets = {name.removeprefix("make ") for name in names if name.startswith("make ")}
    in_makefile = set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    assert {target for target in in_makefile if target.startswith("test")} <= targets <= in_makefile
