"""The public surface, its documentation, the plots and the demo."""

import ast
import inspect
import logging
import re
import shlex
import subprocess
import sys
import types
import typing
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib import pyplot
from matplotlib.axes import Axes

import wcgibbs as wg
from tests.oracle import close
from wcgibbs import demo
from wcgibbs._cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]
B = np.array([0.0, 1.0, 3.0])


def public_objects():
    for module in (wg, wg.balls, wg.bounds, wg.metrics, wg.train, wg.plot):
        prefix = "" if module is wg else module.__name__.removeprefix("wcgibbs.") + "."
        for name in module.__all__:
            yield prefix + name, getattr(module, name)


def members(cls):
    """A class's public methods and properties, as functions; not those of `tuple` or `int`."""
    for name, member in inspect.getmembers(cls):
        function = member.fget if isinstance(member, property) else member
        own = inspect.isroutine(function) and is_ours(function)
        if own and not name.startswith("_"):
            yield name, function, isinstance(member, property)


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("wcgibbs.")


def hints(value):
    return typing.get_type_hints(value, localns={"Axes": Axes}, include_extras=True)


def is_any(hint):
    """Whether a type checker learns nothing from it. A caller's pytree has no better type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return "pytree" not in arguments[1:] and is_any(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(map(is_any, arguments))
    return hint is typing.Any


def classes_in(hint):
    if inspect.isclass(hint) and is_ours(hint) and typing.Protocol not in hint.__bases__:
        yield hint
    for part in (typing.get_origin(hint), *typing.get_args(hint)):
        if part is not None:
            yield from classes_in(part)


def section(value, title):
    found = re.search(rf"^{title}:\n((?: +.*\n|\n)+)", inspect.getdoc(value) + "\n", re.MULTILINE)
    return found[1] if found else ""


def entries(value, title):
    return re.findall(r"^    \**(\w+):", section(value, title), re.MULTILINE)


PUBLIC = dict(public_objects())
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)} | {
    f"{name}.{method}": function
    for name, cls in CLASSES.items()
    for method, function, is_property in members(cls)
    if not is_property
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_is_documented_and_typed(name):
    function = FUNCTIONS[name]
    parameters = [p for p in inspect.signature(function).parameters if p != "self"]
    assert entries(function, "Args") == parameters
    assert section(function, "Returns").strip()
    assert ">>> " in section(function, "Examples")
    annotated = hints(function)
    assert [p for p in (*parameters, "return") if is_any(annotated.get(p, typing.Any))] == []
    assert set(classes_in(annotated["return"])) <= set(PUBLIC.values())


@pytest.mark.parametrize("name", CLASSES)
def test_a_public_class_documents_its_fields_and_exports_their_types(name):
    cls = CLASSES[name]
    fields = {field: hint for field, hint in hints(cls).items() if not field.startswith("_")}
    described = " ".join(base.__doc__ or "" for base in cls.__mro__ if is_ours(base))
    assert [field for field in fields if not re.search(rf"\b{field}[:`]", described)] == []
    for member, function, is_property in members(cls):
        if is_property:
            assert function.__doc__, member
            fields[member] = hints(function)["return"]
    assert {c for hint in fields.values() for c in classes_in(hint)} <= set(PUBLIC.values())


def test_the_reference_covers_every_public_name():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    rendered = re.findall(r"^::: wcgibbs\.(\S+)", pages, re.MULTILINE)
    assert set(rendered) <= set(PUBLIC)
    # A submodule is rendered with all its names.
    assert [name for name in PUBLIC if name.partition(".")[0] not in rendered] == []
    index = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in PUBLIC if f"`{name}`" not in index] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_they_say(page, capsys, tmp_path, monkeypatch):
    if "from flax" in page.read_text():  # It may lag a release of JAX.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        with jax.numpy_rank_promotion("allow"):
            exec(block, scope)
        printed = capsys.readouterr().out
        for promised in re.findall(r"# prints: (.*)", block):
            assert promised in printed
    pyplot.close("all")


def test_the_readme_commands_print_what_it_shows(capsys, tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text()
    assert readme.count("```text") == 1
    commands, shown = re.search(r"```sh\n(.*?)```\s*```text\n(.*?)```", readme, re.DOTALL).groups()
    _install, first, *others = commands.replace("\\\n", "").splitlines()
    assert shlex.split(first, comments=True) == ["python", "-m", "wcgibbs.demo"]
    monkeypatch.chdir(tmp_path)
    assert demo._main([]) == 0
    capsys.readouterr()
    for command, opening in zip(others, shown.split("\n\n"), strict=True):
        assert main(shlex.split(command)[1:]) == 0
        assert capsys.readouterr().out.startswith(opening)


def test_only_the_balls_know_a_balls_type():
    """Other code reads the traits of `Ball`. The command and AUC name balls only to build them."""
    kinds = set(wg.balls.__all__) - {"Ball"}
    for path in (ROOT / "wcgibbs").rglob("*.py"):
        if "balls" in path.parts[len(ROOT.parts) :]:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            is_check = isinstance(node, ast.Call) and ast.unparse(node.func).startswith("is")
            if is_check or isinstance(node, ast.Compare | ast.MatchClass):
                assert not kinds & set(re.findall(r"\w+", ast.unparse(node))), (path, node.lineno)
            if isinstance(node, ast.ImportFrom) and node.module == "wcgibbs.balls":
                allowed = kinds if "_cli" in path.parts else {"KL"}  # KL is the default.
                allowed = allowed | ({"WithinGroups"} if "metrics" in path.parts else set())
                assert kinds & {name.name for name in node.names} <= allowed, path


def test_importing_touches_no_device_setting_or_extra():
    program = (
        "import sys, jax, optax, chex; before = dict(jax.config.values); import wcgibbs;"
        "assert before == jax.config.values;"
        "assert not {'matplotlib', 'blackjax', 'ot', 'statsmodels'} & set(sys.modules);"
        "jax.config.update('jax_num_cpu_devices', 2); print(jax.local_device_count('cpu'))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "2"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "blackjax", None)
    with pytest.raises(ImportError, match=r"wcgibbs\[smc\]"):
        wg.gibbs_smc(jax.random.key(0), jnp.sum, B, jnp.sum, 1.0)


def test_a_second_eager_call_compiles_nothing(caplog):
    data, optimizer = wg.Measure.empirical(B), optax.sgd(0.1)

    def loss(w, z):
        return (w - z) ** 2

    def algorithm(rows):
        return wg.gibbs_posterior(data, loss(data.points, rows.mean()), 1.0)

    def calls(gamma):
        wg.worst_case_risk(B, gamma)
        wg.decompose_gap(data, wg.type_of(B[:2]), jnp.sin, beta=gamma)
        wg.gibbs_gap(data, data, loss, 2, gamma)
        wg.bounds.kl(wg.Joint.from_algorithm(algorithm, data, 2), gamma)
        wg.train.fit(loss, 0.0, B, optimizer, gamma=gamma, steps=3)

    calls(0.1)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        calls(0.2)
    assert not caplog.records


def test_new_values_do_not_retrace():
    chex.clear_trace_counter()
    function = jax.jit(chex.assert_max_traces(lambda m: wg.tilt(m, m.points, 1.0), 1))
    twice = function(function(wg.Measure.empirical(B)))
    close(twice.weights, np.exp(2 * B) / np.exp(2 * B).sum(), 1e-5)


def test_plots_draw_the_results():
    data = wg.Measure.empirical(B)
    report = wg.audit(B, gammas=[0.2, 5], limit=2, by={"g": ["$a_$", "b", None]})
    close(wg.plot.risk_curves({"model": report}).lines[0].get_ydata(), [2.131362223527, 3], 1e-6)
    drawn = wg.plot.concentration(wg.worst_case(data, B, 0.2)).lines[0].get_ydata()
    close(drawn, [0.63427377, 0.8628147, 1], 1e-5)
    close(
        [bar.get_width() + 1 for bar in wg.plot.group_lifts(report).patches],
        [g.lift for g in report.groups],
        1e-6,
    )
    fit = wg.train.Fit(None, None, np.array([3.0, 2.0, np.nan]), 4, 1)
    close(wg.plot.history(fit).lines[0].get_ydata(), [3, 2])
    split = wg.attribute_gap([1, 3, 3, 3], [1, 1, 1, 3], list("abbb"), list("aaab"))
    assert wg.plot.gap(split).patches[0].get_width() == 1
    close(wg.plot.gap(split.decomposition).patches[-1].get_width(), 1, 1e-6)
    gaps = [wg.gibbs_gap(data, data, np.eye(3), 2, lam) for lam in (1.0, 0.1)]
    close(wg.plot.information(gaps).lines[0].get_xdata(), [0.1, 1], 1e-6)
    comparison = wg.bounds.Comparison(0.1, {"a": np.inf, "b": 0.5}, {}, [])
    _, given = pyplot.subplots()
    assert wg.plot.bounds(comparison, given) is given
    assert [text.get_text() for text in given.texts] == ["0.5", "inf"]
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")
    with pytest.raises(ValueError, match="takes a Comparison"):
        wg.plot.bounds(report)
