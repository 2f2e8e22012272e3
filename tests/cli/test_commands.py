"""The commands from end to end: what they print and write, and how they exit."""

import base64
import csv
import dataclasses
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.special import rel_entr
from scipy.stats import binomtest

from wcgibbs import demo
from wcgibbs._cli import commands
from wcgibbs._cli.main import main

ROOT = Path(__file__).parents[2]
MARKUP = "<script>alert('$x^$')</script>合"
COLOURED = "\x1b[31mred"
ERROR = np.r_[np.arange(200) < 90, np.arange(400) < 30].astype(float)  # A rate of 0.2.
SITE = [MARKUP] * 200 + [COLOURED] * 400
BREAKING = rel_entr([0.3, 0.7], [0.2, 0.8]).sum()  # Where that rate can reach 0.3.


@pytest.fixture(autouse=True)
def _results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {"error": ERROR, "steady": np.full(600, 0.3), "site": SITE, "user": range(600)}
    for name, rows in {"a.csv": slice(None), "b.csv": slice(400)}.items():
        with open(name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *list(zip(*columns.values(), strict=True))[rows]])


def stored(text):
    return json.loads(text, parse_constant=pytest.fail)


class Page(HTMLParser):
    """A page's tags, its text, and the text of each plot."""

    def __init__(self, name):
        super().__init__()
        self.tags, self.text, self.plots = set(), "", []
        self.feed(Path(name).read_text("ascii"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "img":
            svg = base64.b64decode(dict(attrs)["src"].removeprefix("data:image/svg+xml;base64,"))
            self.plots.append("".join(ElementTree.fromstring(svg).itertext()))

    def handle_data(self, data):
        self.text += data


def test_an_audit_leads_with_the_answer_and_keeps_text_as_text(capsys):
    flags = "--loss error --by site --shift-in site --limit 0.3 --json r.json --html r.html"
    assert main(["audit", "a.csv", *flags.split()]) == 0
    printed, said = capsys.readouterr()
    assert f"(gamma = {BREAKING:.4g}) takes it to the limit" in printed.replace("\n", " ")
    assert MARKUP in printed and "\x1b" not in printed and not said
    report = stored(Path("r.json").read_text())
    assert report["breaking_gamma"] == pytest.approx(BREAKING)
    assert report["groups"][0]["labels"] == {"site": MARKUP}
    assert report["slices"][0]["rows"] == 200
    page = Page("r.html")
    assert MARKUP in page.text and not page.tags & {"script", "link"}
    assert len(page.plots) == 2 and MARKUP in page.plots[1]


@pytest.mark.parametrize(("required", "status"), [(0.99 * BREAKING, 0), (1.01 * BREAKING, 1)])
def test_the_status_gates(required, status, capsys):
    flags = f"--loss error --limit 0.3 --require-gamma {required} --json - --progress"
    assert main(["audit", "a.csv", *flags.split()]) == status
    printed, said = capsys.readouterr()
    assert stored(printed)["mean"] == pytest.approx(0.2)
    assert "read" in said and "audit" in said and ("failed" in said) == status


def test_the_flags_reach_the_library(capsys):
    flags = "--loss error --ball total-variation --gamma 0.1 --gamma 0.2 --cluster user --json -"
    assert main(["audit", "a.csv", *flags.split(), "--weights", "user"]) == 0
    report = stored(capsys.readouterr().out)
    mean = np.average(ERROR, weights=range(600))
    assert report["curve"]["risk"] == pytest.approx([mean + 0.1, mean + 0.2])
    assert report["clusters"] == 599 and "weight 0" in report["warnings"][0]


def test_several_losses_are_compared_and_each_is_gated(capsys):
    models = ["audit", "a.csv", "--loss", "error", "--loss", "steady", "--json", "-"]
    assert main(models) == 0
    alone = stored(capsys.readouterr().out)
    assert alone["differences"][0]["crossings"] == pytest.approx([BREAKING], 1e-6)
    assert main([*models, *["--limit", "0.4", "--require-gamma", "1", "--html", "r.html"]]) == 1
    both = stored(capsys.readouterr().out)
    assert both.pop("audits")["steady"]["breaking_gamma"] == "Infinity"
    assert both == alone and "steady less error" in Page("r.html").plots[1]


def test_a_report_on_several_models_says_each_thing_once(capsys):
    assert main(["audit", "a.csv", "--loss", "error", "steady", "--limit", "0.4"]) == 0
    paragraphs = capsys.readouterr().out.strip().split("\n\n")
    assert paragraphs[1].startswith("Model error. Verdict: holds")
    assert sum("Verdict" in x for x in paragraphs) == 2
    order = [x for x in paragraphs if "What to do next" in x or "Kullback-Leibler" in x]
    assert "Kullback-Leibler" in order[-1]
    assert sum("Kullback-Leibler" in x for x in paragraphs) == 1
    caveats = paragraphs[paragraphs.index("Caveats\n-------") + 1 :]
    assert caveats == [x for x in paragraphs if x.startswith("Warning:")]
    assert len(set(caveats)) == len(caveats)


def test_the_gap_is_test_less_train(capsys):
    flags = "--loss error --by site --json - --html r.html"
    assert main(["gap", "a.csv", "b.csv", *flags.split()]) == 0
    report = stored(capsys.readouterr().out)
    assert report["gap"] == pytest.approx(120 / 400 - 120 / 600)
    assert report["mix"] == pytest.approx((1 / 2 - 1 / 3) * (180 / 400 - 60 / 600))
    assert [cell["label"] for cell in report["by_cell"]] == [COLOURED, MARKUP]
    assert MARKUP in Page("r.html").plots[0]


def test_the_two_files_of_a_gap_share_their_spellings(capsys):
    Path("a.csv").write_text("l,g\n1,north\n2,south\n")
    Path("b.csv").write_text("l,g\n3,North\n")
    command = ["gap", "a.csv", "b.csv", "--loss", "l", "--by", "g", "--json", "-"]
    assert main(command) == 2 and "b.csv" in capsys.readouterr().err
    assert main([*command, "--case", "ignore"]) == 0
    assert [cell["test_mean"] for cell in stored(capsys.readouterr().out)["by_cell"]] == [3, "NaN"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", "--loss"),
        ("--label error", "needs --metric"),
        ("--loss error --require-gamma 1", "needs --limit"),
        ("--loss error --clip 0.1", "needs --metric log-loss"),
        ("--loss error --gamma -1", "radius"),
        ("--loss error --limit nan", "a number"),
        ("--loss error --ball cube", "chi-square"),
        ("--loss error --json a.csv", "overwrite"),
        ("--loss error --join b.csv --html b.csv", "overwrite"),
        ("--loss error --join - --join -", "only one file"),
        ("--loss error --at-least 0.5", "--limit"),
        ("--accuracy error --at-least 80", "0.8 for 80%"),
        ("--accuracy error --at-least 0.8 --limit 0.2", "not allowed"),
        ("--label error --prediction steady --metric f1 --limit 0.5", "--at-least"),
        ("--label error --prediction steady --metric auc --range 0 1", "certificate"),
        ("--loss error --limit 1 --gate interval", "needs --require-gamma"),
        ("--loss error --limit 1 --require-gamma 1 --gate columns", "needs --shift-in"),
        ("--loss error --limit 1 --require-gamma 1 --gate certificate", "needs --range"),
        ("--loss error --max-weight 2", "--max-weight needs --range"),
        ("--loss error --logits", "needs --label"),
        ("--loss error --model site", "needs --on"),
        ("--loss error --on user", "needs --join or --model"),
        ("--loss error --rows samples", "JSON document"),
        ("--loss error --html absent/r.html", "folder"),
    ],
)
def test_flags_that_cannot_work(flags, reason, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["audit", "a.csv", *flags.split()])
    assert reason in capsys.readouterr().err.splitlines()[-1]


RELEASED = {
    "gap": "accuracy by case clip decimal encoding html json label loss metric no-progress "
    "no-totals positive prediction progress sheet threshold help",
}
RELEASED["audit"] = (
    f"{RELEASED['gap']} ball categorical cluster gamma limit range require-gamma shift-in weights"
)


@pytest.mark.parametrize("command", RELEASED)
def test_released_abbreviations_keep_their_meaning(command, capsys):
    def complaint(flag):
        """Each flag gets a message that names it: for lack of a value, or for having one."""
        is_switch = flag.startswith(("--no-", "--pro", "--he"))
        with pytest.raises(SystemExit, match="2"):
            main([command, flag + "=x" * is_switch])
        return capsys.readouterr().err.splitlines()[-1]

    flags = [f"--{name}" for name in RELEASED[command].split()]
    for flag in flags:
        for start in (flag[:size] for size in range(3, len(flag))):
            if sum(other.startswith(start) for other in flags) == 1:
                assert re.search(f"argument [^:]*{flag}[:/]", complaint(start)), start


@pytest.mark.parametrize("start", [["-m", "wcgibbs"], ["wcgibbs"]])
def test_help_imports_no_library(start, monkeypatch):
    Path("wcgibbs").write_text("from wcgibbs._cli.main import main; main()")  # As pip writes it.
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-X", "importtime", *start, "audit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search("jax|numpy|pyarrow", done.stderr)
    manual = "".join((ROOT / "docs" / x).read_text() for x in ("command-line.md", "files.md"))
    assert {
        flag for flag in re.findall(r"--[a-z-]*[a-z]", done.stdout) if flag not in manual
    } == set()


def test_a_range_adds_a_certificate(capsys):
    flags = ["audit", "a.csv", "--loss", "error", "--gamma", "0", "--range"]
    assert main([*flags, "0", "1", "--json", "r.json", "--html", "r.html"]) == 0
    rate = binomtest(120, 600).proportion_ci().high
    assert stored(Path("r.json").read_text())["certificate"]["risk"] == pytest.approx([rate])
    page = Page("r.html")
    assert all("certified" in x for x in (capsys.readouterr().out, page.text, page.plots[0]))
    assert main([*flags, "-1", "0.5"]) == 2
    assert "must lie in [-1, 0.5]" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([*flags, "1", "0"])


GATE = ["audit", "a.csv", "--loss", "error", "--limit", "0.3", "--require-gamma", "1"]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_no_output_overwrites_an_input_under_another_name(link):
    link("a.csv", "link.csv")
    before = Path("a.csv").read_bytes()
    with pytest.raises(SystemExit, match="2"):
        main([*GATE, "--json", "link.csv"])
    assert Path("a.csv").read_bytes() == before


@pytest.mark.parametrize("name", ["x" * 300, "loop"], ids=["long", "loop"])
def test_an_impossible_name_is_not_a_failed_gate(name, capsys):
    os.symlink("loop", "loop")
    for command in ([*GATE, "--json", name], ["audit", name, "--loss", "error"]):
        assert main(command) == 2 and name in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_not_a_failed_gate(capsys, monkeypatch):
    assert main([*GATE, "--json", "/dev/full"]) == 2 and "/dev/full" in capsys.readouterr().err
    for stream, status in {"stderr": 1, "stdout": 2}.items():
        with open("/dev/full", "w") as full, monkeypatch.context() as patch:
            patch.setattr(sys, stream, full)
            assert main(GATE) == status
    assert "standard output: No space left" in capsys.readouterr().err


def test_a_crash_or_an_unknown_radius_is_not_a_failed_gate(capsys, monkeypatch):
    unknown = dataclasses.replace(commands.audit(ERROR, limit=0.3), breaking_gamma=np.nan)
    monkeypatch.setattr(commands, "audit", lambda *_, **__: unknown)
    assert main(GATE) == 2 and "could not be computed" in capsys.readouterr().err
    monkeypatch.setattr(commands, "audit", lambda *_, **__: {}["key"])
    assert main(GATE) == 2 and "KeyError" in capsys.readouterr().err


def test_the_demo_overwrites_no_table_of_the_users(capsys):
    with pytest.raises(SystemExit, match="2"):
        demo._main(["--output", "a.png"])
    assert "would overwrite a.csv" in capsys.readouterr().err
