"""The manual's links resolve, its examples work, and it leaves out nothing that is public."""

import ast
import json
import re
import shlex
from argparse import _SubParsersAction
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from rewardserve.clients.schemas import Pair, RequestOptions
from rewardserve.models import load
from rewardserve.models.catalog import Catalog
from rewardserve.models.checkpoints.families import all_families
from rewardserve.models.config.transforms import Transform
from rewardserve.models.kinds import all_kinds, kind_named
from rewardserve.models.offline.evaluate.shapes import all_shapes
from rewardserve.models.rules.base import all_rules
from rewardserve.serve.cli import build_parser
from tests.support.deploy.chart import CHART
from tests.support.models.checkpoints import save_classifier
from tests.support.serve.listening import listening
from tests.support.serve.server import app_client
from tests.support.surface import PARTS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAGS_OF_OTHER_PROGRAMS = {
    "--build-arg",
    "--custom-rm-path",
    "--data",
    "--group-rm",
    "--mixed",
    "--reward",
    "--reward-key",
    "--rollout-skip-special-tokens",
    "--served-model-name",
    "--set",
    "--train",
}


def blocks(page, language):
    return [code for found, code in CODE_BLOCK.findall(page.read_text()) if found == language]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def shell_commands(page, program):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


def examples(find):
    """Makes a test case of everything that `find` returns for each page."""
    cases = [
        pytest.param(example, id=f"{page.relative_to(ROOT)}-{number}")
        for page in PAGES
        for number, example in enumerate(find(page))
    ]
    assert cases
    return cases


def links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall("^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def command_parsers():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, _SubParsersAction))
    return commands.choices


def in_surface(part, pattern):
    return {found[1] for fact in PARTS[part]() if (found := re.match(pattern, fact))}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with load(save_classifier(tmp_path_factory.mktemp("model"))) as model:
        yield app_client(model)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} - {target for target, _ in links(readme)} == set()


@pytest.mark.parametrize(
    "text", examples(lambda page: [each for each in blocks(page, "yaml") if re.search("(?m)^models:", each)])
)
def test_settings_examples_are_accepted(text):
    document = yaml.safe_load(text)
    models = Catalog.parse(document).settings()
    assert len(models) == len(document["models"])
    for model in models:
        if model.kind:
            kind_named(model.kind).parse_config(model)


@pytest.mark.parametrize("arguments", examples(lambda page: shell_commands(page, "rewardserve")))
def test_command_examples_are_accepted(arguments):
    assert callable(build_parser().parse_args(arguments).run_command)


def test_the_flags_that_the_text_names_exist():
    named = {flag for page in PAGES for flag in re.findall("`(--[a-z-]+)", prose(page))}
    known = {flag for parser in command_parsers().values() for flag in parser._option_string_actions}
    assert named
    assert named - known - FLAGS_OF_OTHER_PROGRAMS == set()


@pytest.mark.parametrize(
    "arguments", examples(lambda page: [each for each in shell_commands(page, "curl") if "-d" in each])
)
def test_curl_examples_are_answered(http, arguments):
    path = arguments[0].removeprefix("localhost:8000")
    reply = http.post(path, json=json.loads(arguments[arguments.index("-d") + 1]))
    assert reply.status_code == 200, reply.text


@pytest.mark.parametrize("code", examples(lambda page: blocks(page, "python")))
def test_python_examples_parse_and_import_names_that_exist(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rewardserve"):
            module = import_module(node.module)
            assert [alias.name for alias in node.names if not hasattr(module, alias.name)] == []


def test_the_quickstarts_ranking_prints_every_response_best_first(http, capsys):
    (code,) = (each for each in blocks(DOCS / "quickstart.md", "python") if "rerank" in each)
    variables = {}
    with listening(http.app) as url:
        exec(code.replace("http://127.0.0.1:8000", url), variables)
        variables["client"].close()
    scores, responses = zip(*(line.split("  ") for line in capsys.readouterr().out.splitlines()), strict=True)
    assert sorted(responses) == sorted(variables["responses"])
    assert list(scores) == sorted(scores, key=float, reverse=True)


def metrics():
    names = in_surface("metrics", r"rewardserve_(\w+) is of")
    return {re.sub("_(bucket|count|sum)$", "", name) for name in names}


def alerts():
    return re.findall(r"alert: RewardServe(\w+)", (CHART / "files/alerts.yaml").read_text())


# For each sort of public name: the reference pages that list them, and how to find them all.
PUBLIC_NAMES = {
    "kinds": (["kinds"], all_kinds),
    "rules": (["rules"], all_rules),
    "families": (["families"], all_families),
    "transforms": (["transforms"], lambda: [each.name for each in Transform.__subclasses__()]),
    "options and pair fields": (["inputs"], lambda: [*RequestOptions.model_fields, *Pair.model_fields]),
    "routes": (["http"], lambda: in_surface("openapi", r"([A-Z]+ /\S*) has id")),
    "error codes": (["http", "python", "metrics"], lambda: in_surface("errors", r"error (\w+)")),
    "commands": (["commands"], lambda: [f"rewardserve {name}" for name in command_parsers()]),
    "shapes of labelled rows": (["files"], all_shapes),
    "metrics": (["metrics"], metrics),
    "alerts": (["metrics"], alerts),
    "Helm values": (["helm"], lambda: yaml.safe_load((CHART / "values.yaml").read_text())),
}


@pytest.mark.parametrize("sort", PUBLIC_NAMES)
def test_every_public_name_is_in_the_reference(sort):
    pages, find_names = PUBLIC_NAMES[sort]
    text = "".join(prose(DOCS / f"reference/{page}.md") for page in pages)
    names = list(find_names())
    assert names
    assert [name for name in names if not re.search(f'[`"]{re.escape(name)}[`" ]', text)] == []
