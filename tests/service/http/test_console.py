import re

import pytest
from playwright.sync_api import expect

from clickodds import Predictor
from clickodds.schema.fields import Field, Schema
from tests.support.browser import launch_chromium
from tests.support.processes import ADMIN_HEADERS, TOKEN, Server
from tests.support.random_model import add_version, generate_rows

MARKUP = '<img src="x" onerror="document.title=1">'
HOSTILE_SCHEMA = Schema(fields=(Field(name=MARKUP), Field(name="__proto__", kind="list", slots=2)))
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="module")
def versions(directory):
    return [add_version(directory / "ctr", seed) for seed in range(3)]


@pytest.fixture(scope="module")
def server(directory, versions):
    add_version(
        directory / "markup",
        schema=HOSTILE_SCHEMA,
        rows=[{MARKUP: MARKUP, "__proto__": ["<b>", "</b>"]}],
    )
    (directory / "ctr" / versions[0] / "manifest.json").unlink()
    add_version(directory / "traffic")
    add_version(directory / "funnel", labels=("click", MARKUP))
    with Server(
        *(directory / name for name in ("ctr", "markup", "traffic", "funnel")),
        label_window_seconds=0,
    ) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """Fails the test on a script error, a CSP violation or a request to another host."""
    page, violations = browser.new_page(), []
    page.on("pageerror", violations.append)
    page.on("console", lambda message: "Policy" in message.text and violations.append(message.text))
    page.on("dialog", lambda dialog: dialog.accept())
    page.route(re.compile(f"^(?!{re.escape(server.url)}/)"), lambda route: violations.append(route))
    page.goto(server.url)
    yield page
    page.close()
    assert not violations


def read_displayed_probability(page):
    return float(page.locator(".prediction strong").inner_text().rstrip("%")) / 100


def test_form_scores_the_example_and_edited_values(page, directory):
    predictor = Predictor.load(directory / "ctr")
    example = predictor.manifest.example
    assert read_displayed_probability(page) == pytest.approx(
        predictor.predict([example])[0], rel=0.01
    )
    for name, text in [("slotprice", "invalid"), ("city", "Atlantis")]:
        page.get_by_label(name).fill(text)
    page.get_by_role("button", name="Score").click()
    expect(page.locator("#explanation")).to_contain_text("'invalid' is not a finite number")
    page.get_by_label("slotprice").fill("35")
    page.keyboard.press("Enter")
    expect(page.locator(".contributions > div", has_text="city")).to_contain_text("unseen")
    expect(page.locator(".contributions")).to_contain_text("(10, 50] ← 35")
    explanation = predictor.explain(example | {"slotprice": 35, "city": "Atlantis"})
    assert read_displayed_probability(page) == pytest.approx(explanation.probability, rel=0.01)
    largest = max(explanation.contributions, key=lambda entry: abs(entry.contribution))
    expect(page.locator(".contributions > div").first).to_contain_text(
        re.compile(f"{largest.field}.*{re.escape(f'{largest.contribution:+.3f}')}")
    )


def test_traffic_and_unseen_rates_are_displayed(page, server):
    """Uses a dedicated model, because other tests send requests to the default one."""
    page.get_by_label("Model").select_option("traffic")
    version = server.get("/v1/models/traffic").json()["version"]
    expect(page.locator("#status")).to_contain_text(version)
    expect(page.locator("#scores")).to_have_text("No scores yet.")
    rows = [
        row | {"creative": "new"} if index % 2 else row
        for index, row in enumerate(generate_rows(200))
    ]
    server.post("/v1/models/traffic/predict/batch", json={"rows": rows}).raise_for_status()
    expect(page.locator("#rows")).to_have_text("200")
    expect(page.locator("#drift tr").first.locator("td")).to_have_text(
        ["creative", "50.0%", "1.0%", "0.0%", "0.0%"]
    )
    expect(page.locator("#latency")).to_contain_text("ms")
    for chart in ("#scores", "#traffic"):
        expect(page.locator(f"{chart} i[style='height: 100%;']").first).to_be_visible()


def test_rollback_and_reload_require_the_token(page, server, versions):
    expect(page.locator("#versions tr", has_text=versions[0])).to_contain_text("corrupt")
    for token, button, expected_text, live in [
        ("wrong", "Roll back", "admin token", versions[2]),
        (TOKEN, "Roll back", versions[1], versions[1]),
        (TOKEN, "Reload newest", versions[2], versions[2]),
    ]:
        page.get_by_label("Admin token").fill(token)
        page.get_by_role("button", name=button).click()
        expect(page.locator("#action-result")).to_contain_text(expected_text)
        expect(page.locator("#versions tr:has(.live)")).to_contain_text(live)
        assert server.get("/v1/models/ctr").json()["version"] == live


def test_markup_in_names_and_values_is_rendered_as_text(page):
    page.get_by_label("Model").select_option("markup")
    expect(page.locator("#inputs label")).to_have_text([MARKUP, "__proto__"])
    expect(page.locator(".contributions")).to_contain_text(MARKUP * 2)
    expect(page.locator(".contributions span.item")).to_have_text(["<b>", "</b>"])
    expect(page.locator("#drift")).to_contain_text(MARKUP)
    assert page.locator("main img, main b").count() == 0
    error_name = page.evaluate(
        "try { document.body.innerHTML = '<b>' } catch (error) { error.name }"
    )
    assert error_name == "TypeError"


def test_attention_weights_are_rendered_when_present(page):
    def add_attention(route):
        has_token = route.request.headers.get("authorization") == f"Bearer {TOKEN}"
        attention = [{"item": MARKUP, "weight": 0.75, "time": "12", "feedback": ["like"]}]
        route.fulfill(json=route.fetch().json() | {"attention": attention if has_token else None})

    expect(page.locator(".prediction")).to_be_visible()
    page.route("**/explain", add_attention)
    page.get_by_label("Admin token").fill(TOKEN)
    page.get_by_role("button", name="Score").click()
    expect(page.locator(".attention > div")).to_have_text([f"{MARKUP}like, 1275.0%"])


def test_swagger_ui_works_offline(page, server):
    page.goto(f"{server.url}/docs")
    page.locator('[data-path="/v1/models/ctr/predict"]').click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"probability"')


def test_target_selector_switches_the_panels(page, server, directory):
    expect(page.locator("#status")).to_contain_text("Serving")
    expect(page.locator("#target")).to_be_hidden()
    predictor, rows = Predictor.load(directory / "funnel"), generate_rows(50)
    server.post("/v1/models/funnel/predict/batch", json={"rows": rows}).raise_for_status()
    page.get_by_label("Model").select_option("funnel")
    page.get_by_label("Target").select_option(MARKUP)
    expect(page.locator("#versions")).to_contain_text("0.51")
    mean, base_rate = map(float, re.findall(r"[\d.]+", page.locator("#mean").inner_text()))
    expected_mean = 100 * predictor.predict_targets(rows)[MARKUP].mean()
    assert (mean, base_rate) == pytest.approx((expected_mean, 25), rel=0.01)
    (probability,) = predictor.predict_targets([predictor.manifest.example])[MARKUP]
    expect(page.locator(".prediction strong")).to_have_text(f"{100 * probability:.3g}%")


def test_live_quality_shows_the_selected_target(page, server):
    rows = [row | {"request_id": index} for index, row in enumerate(generate_rows(200))]
    server.post("/v1/models/funnel/predict/batch", json={"rows": rows})
    outcomes = [{"request_id": index, "click": index % 2} for index in range(200)]
    server.post("/v1/models/funnel/outcomes", json={"outcomes": outcomes}, headers=ADMIN_HEADERS)
    page.get_by_label("Model", exact=True).select_option("funnel")
    expect(page.locator("#outcome-counts")).to_contain_text("200 joined")
    expect(page.locator("#calibration .observed")).to_have_count(10)
    expect(page.locator("#quality td").nth(2)).to_contain_text("0.")
    page.locator("#target").select_option(MARKUP)
    expect(page.locator("#quality td").nth(2)).to_have_text("\N{EN DASH}")
