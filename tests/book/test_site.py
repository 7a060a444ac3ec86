"""The site build, on a book of two small notebooks."""

import re
import subprocess
import sys

import nbformat
import pytest

from oodlib._core.storage import get_book_root
from oodlib.book.site import build_site

HEADER = (get_book_root() / "notebooks/detectors.py").read_text("utf-8").partition("# %%")[0]


def write_notebook(root, name, code):
    text = f"{HEADER}# %% [markdown]\n# # {name}\n\n{code}\n"
    (root / "notebooks" / f"{name}.py").write_text(text)


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "sources"
    (root / "book/published").mkdir(parents=True)
    (root / "notebooks").mkdir()
    (root / "book/index.md").write_text("# Front\n")
    (root / "_config.yml").write_text("execute:\n  execute_notebooks: 'off'\n")
    chapters = "chapters:\n- file: notebooks/experiment\n- file: notebooks/findings\n"
    (root / "_toc.yml").write_text(f"format: jb-book\nroot: book/index\n{chapters}")
    experiment = '# %% tags=["parameters"]\nscale = "?"\n\n# %%\nprint(scale.upper())'
    write_notebook(root, "experiment", experiment)
    write_notebook(root, "findings", "# %%\nimport sys\nprint('no' + 'ise', file=sys.stderr)")
    return root


def test_build_repeats_only_stale_steps(root, tmp_path, capsys):
    def run_build(scale="demo"):
        build_site(tmp_path / "out", scale, root=root)
        lines = capsys.readouterr().out.splitlines()
        return [line.split()[-2] for line in lines if line.endswith(("executing", "building"))]

    sources = read_files(root)
    assert run_build() == ["experiment:", "findings:", "site:"]
    assert read_files(root) == sources
    pages = tmp_path / "out/html/notebooks"
    assert "DEMO" in (pages / "experiment.html").read_text("utf-8")
    assert "noise" not in (pages / "findings.html").read_text("utf-8")
    assert run_build() == []
    (root / "book/published/paper.csv").write_text("1")
    assert run_build() == ["experiment:", "findings:", "site:"]
    assert run_build("subset") == ["experiment:", "site:"]
    assert "SUBSET" in (pages / "experiment.html").read_text("utf-8")
    download = nbformat.read(tmp_path / "out/html/_sources/notebooks/experiment.ipynb", 4)
    assignments = [cell for cell in download.cells if cell.source.count("scale =")]
    assert [(c.source, c.metadata.tags) for c in assignments] == [
        ('scale = "subset"', ["parameters"])
    ]
    build_site(tmp_path / "out", only=["findings"], root=root)
    assert "Out of date" in (pages / "experiment.html").read_text("utf-8")
    assert "Out of date" not in (pages / "findings.html").read_text("utf-8")


def test_kernel_warns_about_neither_transport_nor_iprogress(root, tmp_path, capfd):
    write_notebook(root, "findings", "# %%\nfrom tqdm.auto import tqdm\nlist(tqdm(range(3)))")
    site = build_site(tmp_path / "out", only=["findings"], root=root)
    log = capfd.readouterr().err
    assert "without encryption" not in log and "IProgress" not in log
    assert "jupyter.widget" not in (site / "notebooks/findings.html").read_text("utf-8")


def test_failed_cell_fails_every_build(root, tmp_path):
    write_notebook(root, "experiment", "# %%\n1 / 0")
    for _ in range(2):
        with pytest.raises(ChildProcessError, match="notebook experiment .* ZeroDivisionError"):
            build_site(tmp_path / "out", root=root)
    assert not (tmp_path / "out/html").exists()


def test_skipped_page_has_a_note_and_a_warning_keeps_the_previous_site(root, tmp_path):
    site = build_site(tmp_path / "out", only=["findings"], root=root)
    assert "Not executed in this build" in (site / "notebooks/experiment.html").read_text("utf-8")
    before = read_files(site)
    (root / "book/index.md").write_text("# Front\n\n[gone](nowhere.md)\n")
    with pytest.raises(ChildProcessError, match="nowhere"):
        build_site(tmp_path / "out", only=["findings"], root=root)
    assert read_files(site) == before


def test_user_directory_or_unknown_notebook_raises(root, tmp_path):
    (tmp_path / "mine/source").mkdir(parents=True)
    with pytest.raises(ValueError, match="not from an earlier build"):
        build_site(tmp_path / "mine", root=root)
    with pytest.raises(ValueError, match="--only must be one of .* got 'nope'"):
        build_site(tmp_path / "out", only=["nope"], root=root)


def test_cli_and_findings_do_not_import_torch():
    modules = "oodlib.cli, oodlib.data, oodlib.runs, oodlib.evaluation, oodlib.reporting.plots"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_scoreboard_lists_the_verdicts_of_the_findings(root, tmp_path):
    code = "# ## The claims\n\n# %%\nfrom oodlib.book.findings.claims import *\n"
    code += 'render_claims([Claim("A", PAPER, [("holds", "")]), Claim("B", THIRD_PARTY, [])])'
    write_notebook(root, "x_findings", code)
    with (root / "_toc.yml").open("a") as toc, (root / "_config.yml").open("a") as config:
        toc.write("- file: notebooks/x_findings\n")
        config.write("sphinx: {config: {myst_heading_anchors: 2}}\n")
    (root / "book/index.md").write_text("# Front\n\n```{include} scoreboard.txt\n```\n")
    site = build_site(tmp_path / "out", only=["x_findings"], root=root)
    page = (site / "book/index.html").read_text("utf-8")
    table = re.sub(r"<[^>]+>|\s", "", page[page.index("<tbody>") : page.index("</tbody>")])
    assert table == "Athepaper✓reproducedBathirdparty○nottested"
    assert "x_findings.html#the-claims" in page
