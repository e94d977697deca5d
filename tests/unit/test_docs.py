import re
import shlex

from tests.support.generated import RECIPES, ROOT
from tests.support.planning import run_cli


def test_readme_samples_match_command_output(monkeypatch):
    monkeypatch.chdir(ROOT)
    pattern = r"```console\n\$ podgc (.*?[^\\])\n(.*?)```"
    samples = re.findall(pattern, (ROOT / "README.md").read_text(), re.S)
    assert len(samples) == 2
    for command, output in samples:
        arguments = shlex.split(command.replace("\\\n", ""))
        assert run_cli(*arguments, env={"COLUMNS": "80"}).stdout == output


def test_every_test_that_the_development_page_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/development.md").read_text()))
    files = list((ROOT / "tests").rglob("test_*.py"))
    defined = {name for file in files for name in re.findall(r"def (test_\w+)", file.read_text())}
    assert named - defined - {file.stem for file in files} == set()
    assert len(named) > 20


def test_every_recipe_is_documented_and_runs_on_the_sample_cluster():
    files = sorted(ROOT.glob("examples/policies/*.yaml"))
    assert {file.stem for file in files} == set(RECIPES)
    for file in files:
        result = run_cli("report", "-f", ROOT / "examples/cluster.json", "--policy", file)
        assert (result.exit_code, "to delete" in result.stdout) == (0, True)


def test_every_link_resolves_to_a_file_and_heading():
    pages, broken = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")], []
    for page in pages:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
