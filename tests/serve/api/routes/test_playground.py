"""In a real browser, against the application behind a path prefix."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from ast import literal_eval

import httpx
import pytest
from selenium.webdriver import Keys
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.models.catalogs import built
from tests.support.models.checkpoints import save_classifier, save_language_model
from tests.support.models.process_models import save_trl_prm
from tests.support.models.questions import chat_reply, mock_endpoint
from tests.support.serve.browser import Page, chromium
from tests.support.serve.listening import listening
from tests.support.serve.runs import call
from tests.support.serve.server import app_client

KEY = "not-a-real-key"
MARKUP = "<img src=x onerror=alert(1)></textarea><b id=injected>"
PROMPT = 'it\'s "$HOME" `x` \\n 😀\nwhy'
RESPONSES = ["it is a word", MARKUP, "no"]
COMPONENTS = [
    {"model": "short", "gate": {"min": 1, "reward": -2}},
    {"model": "scalar", "name": "style", "weight": 3, "reasoning": "strip"},
    {"model": "both", "weight": -0.5},
    {"model": "answer", "when": "maths"},
]


def behind_proxy(app):
    """The application does not learn of the prefix."""

    async def forward(scope, receive, send):
        await app({**scope, "path": scope["path"].removeprefix("/team/rm"), "root_path": ""}, receive, send)

    return Starlette(routes=[Mount("/team/rm", forward)])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def models(tmp_path_factory, other_folder):
    new = tmp_path_factory.mktemp
    objectives = {"kind": "multi-objective", "objectives": ["help", MARKUP], "weights": {"help": 1}}
    with pytest.MonkeyPatch.context() as patch, mock_endpoint(patch) as endpoint:
        endpoint.reply = lambda body: chat_reply(f"{MARKUP} [[4]]")
        with built(
            {"name": "scalar", "path": str(other_folder), "max_length": 256},
            {"name": "several", "path": str(save_classifier(new("several"), labels=2)), **objectives},
            {"name": "steps", "path": str(save_trl_prm(new("steps")))},
            {
                "name": "duel",
                "kind": "pairwise",
                "path": str(save_language_model(new("duel"))),
                "prompt_template": "{{ prompt }} A {{ a }} B {{ b }}",
            },
            {"name": "judge", "kind": "judge", **endpoint.settings},
            {"name": "both", "kind": "ensemble", "members": ["scalar", "several"]},
            {"name": "short", "kind": "rule", "rule": "length", "at_most": 20, "workers": 1},
            {"name": "answer", "kind": "rule", "rule": "exact", "workers": 1},
            {"name": "mix", "kind": "hybrid", "components": COMPONENTS, "unfinished_penalty": 0.25},
            {"name": "outer", "kind": "hybrid", "components": ["mix"], "transforms": ["sigmoid"]},
        ) as loaded:
            yield loaded


@pytest.fixture(scope="module")
def url(models):
    with listening(behind_proxy(app_client(*models.values(), default="scalar").app)) as address:
        yield f"{address}/team/rm/"


@pytest.fixture(scope="module")
def keyed_url(models):
    with listening(behind_proxy(app_client(models["scalar"], api_key=KEY).app)) as address:
        yield f"{address}/team/rm/"


@pytest.fixture(autouse=True)
def nothing_goes_wrong_in_the_page(request):
    yield
    if "browser" in request.fixturenames and request.node.funcargs.get("browser"):
        browser = request.node.funcargs["browser"]
        injected = browser.execute_script("return document.querySelector('#injected, img[src=x]')")
        browser.execute_script("sessionStorage.clear(); Storage.prototype.setItem = () => {}")
        browser.get("about:blank")
        complaints = [each for each in browser.get_log("browser") if each["level"] == "SEVERE"]
        assert (injected, [each for each in complaints if each["source"] != "network"]) == (None, [])


@pytest.fixture
def page(browser, url):
    page = Page(browser, url)
    page.fill("#prompt", PROMPT)
    page.fill(".candidate textarea", *RESPONSES)
    return page


def numbers(texts):
    return [float(text) for text in texts]


def open_run(page, name):
    page.until(lambda: name in [each.get_property("value") for each in page.all("#run option")])
    next(each for each in page.all("#run option") if each.get_property("value") == name).click()


def labels(page):
    """Gives the label that the results put on each response."""
    return dict(zip(page.texts(".response"), page.texts("[data-candidate]"), strict=True))


def test_the_files_need_no_key_and_may_load_nothing_from_elsewhere(model):
    http = app_client(model, api_key=KEY)
    page = http.get("/")
    sources = {
        word for rule in page.headers["content-security-policy"].split(";") for word in rule.split()[1:]
    }
    assert sources == {"'none'", "'self'", "'script'"}
    assets = re.findall('(?:src|href)="(playground/.*?)"', page.text)
    assert {http.get(f"/{path}").status_code for path in assets} == {200}
    for name in ("__init__.py", "..%2Fapp.py", "nothing.js"):
        assert http.get(f"/playground/{name}").status_code == 404


def test_a_route_prefix_gains_its_closing_slash(http):
    async def prefixed(scope, receive, send):
        await http.app({**scope, "path": scope["path"].removeprefix("/team/rm") or "/"}, receive, send)

    assert type(http)(prefixed).get("/team/rm").url.path == "/team/rm/"


@pytest.mark.parametrize("action", ["rerank", "score"])
def test_candidates_are_ranked_with_bars_and_their_exact_text(page, models, action):
    page.choose("#action", action)
    page.send()
    expected = models["scalar"].rerank(PROMPT, RESPONSES).results
    scores, responses = [each.score for each in expected], [RESPONSES[each.index] for each in expected]
    assert page.texts(".response") == responses
    assert numbers(page.texts(".score")) == pytest.approx(scores, rel=2e-3)
    best, middle, worst = (each.rect["width"] for each in page.all(".bar i"))
    assert best > worst > 0
    assert middle == pytest.approx(
        worst + (best - worst) * (scores[1] - scores[2]) / (scores[0] - scores[2]), abs=2
    )
    page.one(".exact summary").click()
    assert page.texts(".exact pre") == [models["scalar"].render([(PROMPT, responses[0])]).inputs[0].text]


def test_objectives_members_and_critiques(page, models):
    page.choose("#model", "several")
    page.send()
    best = models["several"].rerank(PROMPT, RESPONSES).results[0].details["objectives"]
    assert page.texts(".bars th")[1].startswith(MARKUP)
    assert numbers(note.split()[0] for note in page.texts(".bars small")[:2]) == pytest.approx(
        [*best.values()], rel=1e-3
    )
    assert numbers(page.texts(".bars td:last-child")[:3]) == pytest.approx(
        [best["help"], 0, best["help"]], rel=1e-3
    )

    page.choose("#model", "both")
    page.send()
    assert page.texts(".bars th")[:2] == ["scalar", "several"]
    page.one(".exact summary").click()
    assert page.texts(".exact h4") == ["scalar", "several"]

    page.choose("#model", "judge")
    page.send()
    assert page.texts("blockquote") == [f"{MARKUP} [[4]]"] * 3


def test_a_hybrids_parts_add_up_on_one_scale(page, models):
    page.choose("#model", "mix")
    page.one("#more summary").click()
    page.fill("#options", '{"finished": false}')
    page.send()
    widths, sizes = [], []
    for place, response in enumerate(page.texts(".response"), 1):
        table = f".ranking > :nth-child({place}) > .bars"
        names, values = page.texts(f"{table} th"), page.texts(f"{table} td:last-child")
        if response == MARKUP:
            parts = [-2]
            assert names[0] == "short gate failed (scored 0, needs at least 1), so it alone sets the reward"
            assert names[1] == "style not run"
        else:
            # An unfinished response may all be reasoning, which `style` strips.
            (style,) = models["scalar"].score([(PROMPT, "")]).scores
            (both,) = models["both"].score([(PROMPT, response)]).scores
            parts = [3 * style, -0.5 * both, -0.25]
            assert names[0] == "short gate passed (scored 1, needs at least 1)"
            assert [name.split()[-1] for name in names[1:3]] == ["3", "-0.5"]
            assert names[3:] == ["answer not used for this task", "Unfinished response", "Sum"]
        shown = numbers(value for value in values if value != "\N{EN DASH}")
        assert shown == pytest.approx([*parts, sum(parts)], rel=2e-3)
        assert values[-1] == page.texts(".score")[place - 1]
        widths += [each.rect["width"] for each in page.all(f"{table} .bar i")]
        sizes += map(abs, parts)
    assert widths == pytest.approx([size * max(widths) / max(sizes) for size in sizes], abs=2.1)


def test_a_nested_hybrid_shows_its_transform_and_each_members_text(page, models):
    response = "<think>a</think>no"
    page.choose("#model", "outer")
    page.fill(".candidate textarea", response, response, response)
    page.send()
    assert page.texts("tfoot th")[:2] == ["Sum", "After sigmoid"]
    total, final = numbers(page.texts("tfoot td:last-child")[:2])
    assert final == pytest.approx(1 / (1 + math.exp(-total)), abs=1e-3)
    page.one(".exact summary").click()
    names = [name.split()[::2] for name in page.texts(".exact h4")]
    assert names == [
        ["mix", "short"],
        ["mix", "style"],
        ["mix", "both", "scalar"],
        ["mix", "both", "several"],
    ]
    expected = [
        models[name].render([(PROMPT, response)], **options).inputs[0].text
        for name, options in [
            ("short", {}),
            ("scalar", {"reasoning": "strip"}),
            ("scalar", {}),
            ("several", {}),
        ]
    ]
    assert page.texts(".exact pre") == expected
    assert expected[1] != expected[2]


def test_every_change_to_the_form_marks_the_results_until_it_is_undone(page):
    page.one("#more summary").click()
    page.send()
    for change, selector, new, old in [
        (page.fill, "#prompt", "other", PROMPT),
        (page.fill, "#system", "be brief", ""),
        (page.fill, "[name=task]", "chat", ""),
        (page.fill, "#options", "{}", ""),
        (page.choose, "#truncation", "error", ""),
        (page.choose, "#action", "score", "rerank"),
        (page.choose, "#model", "judge", "scalar"),
    ]:
        page.one("#copy-curl").click()
        assert (bool(page.all("#stale")), bool(page.all("#snippet"))) == (False, True), selector
        change(selector, new)
        assert (bool(page.all("#stale")), bool(page.all("#snippet"))) == (True, False), selector
        change(selector, old)
    page.one("#add").click()
    assert "form has changed" in page.texts("#stale")[0]
    page.send()
    assert not page.all("#stale")


def test_old_results_never_label_another_candidate(page):
    page.send()
    page.one(".remove").click()
    page.fill(".candidate textarea", RESPONSES[1], "edited")
    assert labels(page) == dict(
        zip(RESPONSES, ["Removed candidate", "Candidate 1", "Text before your edit"], strict=True)
    )
    page.fill(".candidate textarea", "ok", "x y " * 400)
    page.send()
    page.one(".remove").click()
    assert page.texts("#results .notice")[0].startswith("Candidate 1: ")


def test_a_model_that_changed_on_the_server_is_described_again(page, models, monkeypatch):
    page.send()
    monkeypatch.setattr(models["scalar"], "fingerprint", "0123456789abcdef")
    page.one(".exact summary").click()
    assert "has fingerprint 0123456789abcdef" in page.texts(".exact .notice")[0]
    page.send()
    assert (page.texts("#about-model")[0][-16:], page.all("#stale")) == ("0123456789abcdef", [])


def test_a_late_reply_is_marked_or_dropped(page):
    with page.late_reply("/rerank", page.one("#send").click):
        page.one(".remove").click()
    assert (labels(page)["no"], bool(page.all("#stale"))) == ("Candidate 2", True)
    with page.late_reply("/rerank", page.one("#send").click):
        page.fill(".candidate textarea", "newer", "newest")
        page.send()
    assert (labels(page), page.all("#stale")) == ({"newer": "Candidate 1", "newest": "Candidate 2"}, [])


@pytest.mark.parametrize(
    ("model", "options", "field"),
    [
        ("answer", "", "reference"),
        ("answer", '{"on_error": null}', "reference"),
        ("scalar", '{"aggregate": "min"}', "options"),
        ("scalar", '{"colour": 1}', "options"),
        ("scalar", "[", "options"),
    ],
)
def test_an_error_unfolds_and_focuses_the_field_that_it_names(page, model, options, field):
    page.choose("#model", model)
    page.one("#more summary").click()
    page.fill("#options", options)
    page.one("#more summary").click()
    page.send()
    assert (page.focused(), page.one("[aria-invalid]").get_attribute("name")) == (field, field)
    assert page.texts("#field-error")[0] in page.texts("#results .notice")[0]


def test_every_model_accepts_its_example_options(page, models):
    page.one("#more summary").click()
    page.fill("[name=reference]", "no")
    examples = {}
    for name in models:
        page.choose("#model", name)
        examples[name] = page.one("#options").get_attribute("placeholder")
        page.fill("#options", examples[name])
        page.send()
        assert (len(page.all(".score")), page.all("#results .bad")) == (3, []), name
    assert [[*json.loads(examples[name])] for name in ("several", "steps")] == [["weights"], ["aggregate"]]


def test_a_reload_keeps_what_was_typed(page):
    page.choose("#model", "judge")
    page.choose("#action", "score")
    page.one("#more summary").click()
    page.fill("#system", "be brief")
    page.choose("#truncation", "error")
    page.one(".remove").click()
    page.one("#add").click()
    page.press("typed")
    page.browser.refresh()
    page.one("#prompt")
    values = [each.get_property("value") for each in page.all("#compose :is(select, textarea)")]
    assert values == ["judge", "score", PROMPT, *RESPONSES[1:], "typed", "be brief", "error"]


def test_steps_are_coloured_by_their_scores(page, models):
    steps = ["😀😀 it is", "a word", "so 5"]
    page.choose("#model", "steps")
    for _ in range(2):
        page.one(".remove").click()
    page.fill(".candidate textarea", "\n".join(steps))
    page.send()
    scores = models["steps"].score([{"prompt": PROMPT, "steps": steps}]).details[0]["step_scores"]
    assert page.texts("mark") == steps
    assert [each.get_attribute("class") for each in page.all("mark")] == [
        "good" if each >= 0.5 else "poor" for each in scores
    ]
    assert numbers(page.texts(".response small")) == pytest.approx(scores, rel=0.06)


def test_a_kind_that_cannot_score_still_ranks_and_compares(page, models):
    page.choose("#model", "duel")
    assert page.texts("#action option") == ["POST /rerank", "POST /compare"]
    page.send()
    assert page.texts(".response") == [
        RESPONSES[each.index] for each in models["duel"].rerank(PROMPT, RESPONSES).results
    ]
    page.choose("#action", "compare")
    page.send()
    chance = models["duel"].compare(PROMPT, *RESPONSES[:2]).prob_a
    shown = dict(zip(page.texts(".response"), numbers(page.texts(".score")), strict=True))
    assert shown == pytest.approx({RESPONSES[0]: chance, RESPONSES[1]: 1 - chance}, abs=1e-3)


def test_a_refusal_names_the_candidate_and_an_option_mends_it(page):
    page.fill(".candidate textarea", "ok", "x y " * 400, "no")
    page.send()
    assert page.texts("#results .notice")[0].startswith("Candidate 2: ")
    assert page.focused() == "truncation"
    page.choose("[name=truncation]", "response_end")
    assert not page.all("#field-error, [aria-invalid]")
    page.send()
    assert "cut off" in page.texts("#results .notice")[-1]
    page.fill("#options", "[")
    page.send()
    assert "must be a JSON object" in page.texts("#results .notice")[0]


def test_keyboard_alone_with_a_key_on_a_narrow_dark_screen(browser, keyed_url):
    page = Page(browser, keyed_url, width=320, scheme="dark")
    page.one("#key")
    page.press("wrong" + Keys.ENTER)
    assert "did not accept" in page.texts("#key-problem")[0]
    page.press(KEY + Keys.ENTER)
    page.one("#prompt")
    while browser.switch_to.active_element.get_attribute("id") != "add":
        page.press(Keys.TAB)
    page.press(Keys.ENTER)
    page.press("w" * 100)
    page.press(Keys.CONTROL + Keys.ENTER)
    assert "w" * 100 in page.texts(".response")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 320
    assert (
        browser.execute_script("return getComputedStyle(document.body).backgroundColor") == "rgb(16, 19, 27)"
    )

    browser.refresh()
    page.one("#forget-key").click()
    browser.refresh()
    assert page.one("#key")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("action", ["rerank", "score", "compare"])
def test_the_copied_calls_run(browser, keyed_url, models, action):
    page = Page(browser, keyed_url)
    page.one("#key").send_keys(KEY + Keys.ENTER)
    page.fill("#prompt", PROMPT)
    page.fill(".candidate textarea", *RESPONSES)
    page.one("#more summary").click()
    page.fill("[name=task]", "chat")
    page.fill("#options", '{"on_error": null}')
    page.choose("#action", action)

    def run(button, *program):
        page.one(button).click()
        (code,) = page.texts("#snippet")
        assert KEY not in code
        env = {**os.environ, "REWARDSERVE_API_KEY": KEY, "no_proxy": "127.0.0.1"}
        return subprocess.run(
            [*program, "-c", code], env=env, capture_output=True, text=True, check=True
        ).stdout

    curl, python = json.loads(run("#copy-curl", "sh")), literal_eval(run("#copy-python", sys.executable))
    page.one("#forget-key").click()
    if action == "compare":
        assert [curl["prob_a"], python] == pytest.approx(
            [models["scalar"].compare(PROMPT, *RESPONSES[:2]).prob_a] * 2, abs=1e-4
        )
        return
    if action == "rerank":
        curl["scores"] = [each["score"] for each in sorted(curl["results"], key=lambda each: each["index"])]
        python = [score for _, score in sorted(python)]
    expected = models["scalar"].score([(PROMPT, each) for each in RESPONSES]).scores
    assert [*curl["scores"], *python] == pytest.approx(expected * 2, abs=1e-4)


def test_live_figures_follow_the_traffic(page):
    assert page.texts("#live-median strong") == ["\N{EN DASH}"]
    page.send()
    page.until(lambda: re.fullmatch(r"[\d.,]+ m?s", page.texts("#live-median strong")[0]))
    assert float(page.texts("#live-items strong")[0]) > 0


def test_rates_and_percentiles(page):
    def exposition(items, *counts):
        buckets = [
            f'rewardserve_request_seconds_bucket{{le="{bound}",model="{model}",route="/score"}} {count}'
            for model, own in (('a\\"}', counts), ("", [items] * 3))
            for bound, count in zip(("0.1", "1.0", "+Inf"), own, strict=True)
        ]
        return "\n".join([f'rewardserve_items_total{{model="a"}} {items}', *buckets])

    script = """
        const { read, between } = await import("./playground/live.js");
        const [before, now] = [...arguments].map(read);
        const { items, median, slow } = between({ time: 0, ...before }, { time: 4, ...now });
        return [items, median, slow];
    """
    found = page.browser.execute_script(script, exposition(10, 5, 5, 5), exposition(110, 85, 105, 105))
    assert found == pytest.approx([25, 0.1 * 50 / 80, 0.1 + 0.9 * 15 / 20])


def test_each_run_has_its_curves_and_warnings(page, url):
    name = f"a/b?{MARKUP}"
    with httpx.Client(base_url=url, trust_env=False, timeout=90) as http:
        http.post("score", json={"text": "no", "run": "plain"}).raise_for_status()
        for step in range(3):
            pairs = [{"prompt": "why", "response": "no", "id": MARKUP, "finished": False}] * 8
            http.post(
                "score", json={"pairs": pairs, "model": "both", "run": name, "step": step}
            ).raise_for_status()
    open_run(page, name)
    page.until(lambda: page.texts("#run-report .quiet")[0].startswith("Step 2 · 24 items"))
    assert {"Reward", "Response length", "Ensemble disagreement", "Components"} <= set(
        page.texts("figcaption")
    )
    assert "100% (8 of 8) of the rollouts were cut off" in page.texts("#run-report .notice")[0]
    assert (page.texts(".levels li"), page.texts(".notable code")[0]) == (["step 2 100%"], MARKUP)
    page.choose("#run", "plain")
    page.until(lambda: page.texts("#run-report .quiet")[0].startswith("1 item"))


def test_runs_of_any_name_open_and_never_show_each_others_curves(page, url):
    names = ["..", ".", "a/../b", "50%?x#y", "a\nb"]
    with httpx.Client(base_url=url, trust_env=False, timeout=90) as http:
        for step, name in enumerate(names):
            http.post("score", json={"text": "no", "run": name, "step": step}).raise_for_status()

    def shows(step):
        return page.texts("#run-report .quiet")[0].startswith(f"Step {step} ")

    for step, name in enumerate(names):
        open_run(page, name)
        assert shows(step)
    with page.late_reply("/run?", lambda: open_run(page, "..")):
        assert not [each for each in page.all("#run-report .quiet") if each.text.startswith("Step 4 ")]
        open_run(page, ".")
        assert shows(1)
    assert shows(1)
    page.browser.refresh()
    assert shows(1)


def test_the_charts_show_each_figure_that_a_warning_quotes(browser, model):
    http = app_client(model)
    http.app.state.service.monitor.registry.part.record(
        [
            call([step / 10], step, pairs=[{"prompt": "p", "response": "x" * (1000 + 100 * step)}])
            for step in range(30)
        ]
    )
    with listening(http.app) as address:
        page = Page(browser, address, width=375)
        (warning,) = page.texts("#run-report .notice")
        early, late, whole = (
            f"steps {first}\N{EN DASH}{last}" for first, last in [(0, 5), (24, 29), (0, 29)]
        )
        assert warning.startswith(
            f"From {early} to {late}, the mean length went from 1,250 to 3,650 characters, and the "
        )
        assert "reward from 0.25 to 2.65." in warning
        assert "a correlation of 1 across steps" in warning
        assert page.texts(".levels li") == [
            f"{early} 0.25",
            f"{late} 2.65",
            f"{early} 1,250",
            f"{late} 3,650",
            f"{whole} 1",
        ]
        assert len(browser.find_elements("css selector", "path.level")) == 5
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 375
