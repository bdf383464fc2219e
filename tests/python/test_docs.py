"""The README and the docs: examples run, links lead somewhere, and the reference is whole."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ferrule
from command_line import environment
from tiny_models import LLAMA, write_model

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if examples(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def run(command, folder):
    done = subprocess.run(
        command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


@pages_with("python")
def test_the_python_examples_run(page, tmp_path):
    """A page's examples are one program. A small model in a folder stands for the named one."""
    model = tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct"
    write_model(model, LLAMA)
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "example.py").write_text("\n".join(examples(page, "python")))
    run([sys.executable, "example.py"], tmp_path)


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no compiler")
@pages_with("cpp")
def test_the_cpp_examples_run(page, tmp_path):
    package = Path(ferrule.__file__).parent
    library = [f"-I{ROOT / 'include'}", f"-L{package}", f"-Wl,-rpath,{package}", "-lferrule"]
    for example in examples(page, "cpp"):
        (tmp_path / "example.cpp").write_text(example)
        run(["c++", "-std=c++20", "example.cpp", *library], tmp_path)
        run([tmp_path / "a.out"], tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_reference_has_every_name(tmp_path):
    """If not, run `make docs`. Signatures are spelled differently by each version of Python."""
    run([sys.executable, ROOT / "scripts/write_reference.py", tmp_path], tmp_path)
    written = {page.name: anchors(page) for page in tmp_path.iterdir()}
    assert written == {page.name: anchors(page) for page in (ROOT / "docs/api").iterdir()}
    assert len(written["core.md"]) > 300
