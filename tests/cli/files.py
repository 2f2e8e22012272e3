"""Saves small files, and reads them as the command does."""

from wcgibbs._cli.arguments import parse
from wcgibbs._cli.inputs import audit_inputs
from wcgibbs._cli.main import main

LOSSES = [0.125, 1.5, 2.25, 0.75, 3.0, 0.5]
SITES = ["north", "south", "é, ouest", "north", "south", "north"]
CLEAN = 'loss,site\n0.125,north\n1.5,south\n2.25,"é, ouest"\n0.75,north\n3,south\n0.5,north\n'
BY_SITE = "--loss loss --by site"


def save(content, name="results.csv"):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def read(name, flags):
    return audit_inputs(parse(["audit", name, *flags.split()]))


def assert_clean(inputs):
    assert [x.tolist() for x in inputs.losses.values()] == [LOSSES]
    assert [x.by_row().tolist() for x in inputs.columns["by"].values()] == [SITES]
    assert not inputs.warnings


def assert_refused(name, flags, parts, capsys):
    """Checks for status 2, and for each of the `parts` between bars in a message of one line."""
    assert main(["audit", name, *flags.split()]) == 2
    printed, said = capsys.readouterr()
    assert not printed and said.rstrip().isprintable()
    for part in parts.split("|"):
        assert part in said
