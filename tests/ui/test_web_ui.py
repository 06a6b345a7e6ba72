"""The pages in headless Chromium."""

import hashlib
import os
import shutil
import urllib.request
from contextlib import closing, contextmanager

import aiohttp
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support.common import wait_until
from support.fake_cell import (
    ManualClock,
    open_recording_session,
    record_frames,
)
from support.fake_tracker import BLUE, IMAGE_SHAPE, RED, make_color_tracker, make_frame
from support.lerobot_factory import write_dataset
from support.operation_page import get_mask_centers, serve_operation_page
from support.training import run_training
from support.web_client import (
    WebSocketClient,
    get_field_values,
    launch_robot_script,
    serve_session,
    to_screen_coordinates,
)

from dvla import Policy, UserError
from dvla.data.dataset import Dataset
from dvla.data.schema import decode_masks
from dvla.grounding.mask_validation import find_interior_point
from dvla.sim.evaluation.rollout import RolloutSpec, reset_for_trial
from dvla.training.config import TrainConfig
from dvla.ui.annotation import AnnotationSession, open_annotation_directory
from dvla.ui.debounce import DEBOUNCE_S, Debouncer


@pytest.fixture
def server():
    with serve_operation_page() as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        end_test = pytest.fail if os.environ.get("CI") else pytest.skip
        end_test("needs Chromium on the PATH")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])) as chromium,
    ):
        yield chromium


@pytest.fixture
def open_page(browser):
    """Returns a function that opens a link. No page may raise an error, or send a request to another origin."""
    pages = []
    violations = []

    def open_link(link, width=1280, height=720, **options):
        origin = link.split("/?")[0]

        def check_request(request):
            if not request.url.startswith(("data:", origin)):
                violations.append(request)

        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        pages.append(page)
        page.on("pageerror", lambda error: violations.append(error))
        page.on("request", check_request)
        page.goto(link)
        page.wait_for_selector("#view[data-frame]")
        return page

    yield open_link
    for page in pages:
        page.close()
    assert not violations


def test_clicks_on_an_object_and_the_basket_complete_the_simulated_task(open_page):
    masks = reset_for_trial(RolloutSpec("object-full-shuffle", 7, 0, "vi", True), 0).render_masks()
    with launch_robot_script("--robot", "sim") as (process, link):
        page = open_page(link)
        for role, name in (("target", "orange_juice_1"), ("goal", "basket_1")):
            expect(page.locator("#start")).to_be_disabled()
            page.mouse.click(*to_screen_coordinates(page, np.add(find_interior_point(masks[name]), 0.5) / 256))
            expect(page.locator(f"#{role}")).to_have_class("ok", timeout=30_000)
        expect(page.locator("#instruction")).to_have_text("VIfollow visual instruction")
        page.click("#start")
        status = page.locator("#status.done, #status.fault")
        expect(status).to_be_visible(timeout=480_000)
        expect(status).to_have_text("success: the orange juice has reached the basket")
        expect(page.locator("#latency")).to_contain_text("policy")
        page.click("#reset")
        expect(page.locator("#target")).not_to_have_class("ok", timeout=30_000)
    assert (process.returncode, process.errors) == (0, "")


@pytest.mark.parametrize("size", [(820, 1180), (1180, 400)])
def test_taps_on_a_letterboxed_tablet_land_on_their_objects(open_page, server, size):
    page = open_page(server.link, *size, has_touch=True, is_mobile=True, device_scale_factor=2)
    box = page.locator("#view").bounding_box()
    page.touchscreen.tap(box["x"] + 1, box["y"] + 1)  # In the letterbox margin.
    corners = {"target": np.add(RED, (0.06, -0.08)), "goal": np.add(BLUE, (-0.06, 0.08))}
    for role, coordinates in corners.items():
        page.touchscreen.tap(*to_screen_coordinates(page, coordinates))
        expect(page.locator(f"#{role}")).to_have_class("ok")
    assert get_mask_centers(server.session) == {"target": RED, "goal": BLUE}
    read_pixel = "canvas => [...canvas.getContext('2d').getImageData(96, 48, 1, 1).data]"
    red, green, blue, _ = page.locator("#view").evaluate(read_pixel)
    assert green > 60
    assert blue > 200 > red  # The goal's color tints the square.
    page.tap("#start")
    wait_until(lambda: server.robot.actions)
    page.locator("aside").evaluate("panel => panel.scrollTo(0, 9999)")
    expect(page.locator("#stop")).to_be_in_viewport(ratio=1)
    page.tap("#stop")
    wait_until(lambda: not server.session.is_running)


def test_markup_stays_text_and_a_reload_stops_the_robot_and_keeps_the_instruction(open_page, server):
    page = open_page(server.link)
    text = "<img src=x onerror=alert(1)> & this"
    page.fill("[name=text]", text)
    expect(page.locator("#validation-error")).to_have_text('click what "this" stands for')
    page.mouse.move(*to_screen_coordinates(page, (0.15, 0.35)))
    page.mouse.down()
    page.mouse.move(*to_screen_coordinates(page, (0.35, 0.65)))
    page.mouse.up()
    page.mouse.click(*to_screen_coordinates(page, BLUE))
    expect(page.locator("#goal")).to_have_class("ok")
    page.click("#undo")
    expect(page.locator("#goal")).not_to_have_class("ok")
    page.click("#start")
    wait_until(lambda: server.robot.actions)
    page.reload()
    expect(page.locator("#status")).to_contain_text("went silent")
    expect(page.locator("#instruction")).to_have_text("VLI" + text)
    expect(page.locator("[name=text]")).to_have_value(text)
    assert not server.session.is_running
    assert get_mask_centers(server.session) == {"target": RED}
    assert not page.locator("aside img").count()


def test_a_second_page_watches_and_can_stop_and_later_take_over(open_page, server):
    first = open_page(server.link)
    first.fill("[name=text]", "go")
    second = open_page(server.link)
    expect(second.locator("#control-status")).to_have_text("watching")
    expect(second.locator("#start")).to_be_disabled()
    first.click("#start")
    wait_until(lambda: server.session.is_running)
    second.keyboard.press("Escape")
    wait_until(lambda: not server.session.is_running)
    first.close()
    second.click("#take-control")
    expect(second.locator("#start")).to_be_enabled()


def test_repeated_clicks_on_the_record_page_start_nothing_and_the_role_resets(open_page, tmp_path, monkeypatch):
    clock = ManualClock()
    monkeypatch.setattr("dvla.ui.server.Debouncer", lambda _: Debouncer(clock))
    monkeypatch.setattr("dvla.ui.server.HEARTBEAT_TIMEOUT_S", 60)

    def wait_for_server():
        """The server handles a page's messages in order, so this field's value follows all that were sent before."""
        prompt = f"prompt at {clock()} s"
        page.fill("[name=li]", prompt)
        wait_until(lambda: session.field_values.get("li") == prompt, 30)
        return prompt

    def click_both_objects():
        for role, position in (("target", RED), ("goal", BLUE)):
            page.mouse.click(*to_screen_coordinates(page, position))
            expect(page.locator(f"#{role}")).to_have_class("ok", timeout=30_000)

    with open_recording_session(tmp_path / "data") as session, serve_session(session) as link:
        page = open_page(link, height=900, has_touch=True)
        click_both_objects()
        wait_for_server()
        page.click("#start")
        wait_until(lambda: session.is_running, 30)
        record_frames(session, 2)
        page.click("#stop")
        clock.advance(DEBOUNCE_S)
        corrected_prompt = wait_for_server()
        page.click("#keep")
        expect(page.locator("#progress")).to_contain_text("1 episodes", timeout=30_000)
        click_both_objects()
        box = page.locator("#start").bounding_box()
        for click in (page.mouse.click, page.touchscreen.tap, page.mouse.click):
            clock.advance(1)
            click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
            wait_for_server()
        assert session.robot.engage_count == 1
        clock.advance(DEBOUNCE_S)
        expect(page.locator("#start")).to_be_enabled(timeout=30_000)
        page.close()
    (episode,) = Dataset(tmp_path / "data", tmp_path).episodes
    assert episode.get_annotation(0, 1).prompts_by_mode["li"] == [(corrected_prompt, ())]


def test_a_wrong_token_or_origin_is_rejected(browser, server):
    with closing(browser.new_page()) as page:
        assert page.goto(server.link[:-1]).status == 403
        assert "token is wrong" in page.content()
    for link, origin in (
        (server.link[:-1], None),
        (server.link.split("=")[0], None),
        (server.link, "http://127.0.0.1:1"),
        (server.link, "null"),
    ):
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            WebSocketClient(link, origin)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.link) as response:
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]


def draw_moving_square(frame_index):
    return make_frame(frame_index, red=(0.2 + 0.03 * (frame_index % 8), 0.5))


def hash_files(directory):
    return {path: hashlib.sha1(path.read_bytes()).digest() for path in directory.rglob("*") if path.is_file()}


def get_target_positions(episode):
    """Returns the target's horizontal center in each frame, as a fraction of the image's width."""
    positions = []
    for frame_index in range(len(episode)):
        (mask,) = decode_masks(episode.get_annotation(frame_index, 1).masks["target"], IMAGE_SHAPE)
        positions.append(mask.nonzero()[1].mean() / IMAGE_SHAPE[1])
    return positions


def test_annotation_resumes_leaves_the_dataset_unchanged_and_trains(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr("dvla.ui.debounce.DEBOUNCE_S", 0)
    columns = {"observation.state": np.random.default_rng(0).random((16, 3)), "action": np.zeros((16, 2))}
    dataset_directory = write_dataset(tmp_path / "set", "v3.0", [8, 8], columns, ["top"], draw=draw_moving_square)
    output_directory = tmp_path / "masks"
    initial_hashes = hash_files(dataset_directory)
    dataset = Dataset(dataset_directory, tmp_path)

    @contextmanager
    def serve_annotation_page():
        with (
            open_annotation_directory(dataset, output_directory),
            serve_session(AnnotationSession(dataset, output_directory, make_color_tracker())) as link,
        ):
            yield link

    with serve_annotation_page() as link:
        page = open_page(link)
        page.locator("[name=frame]").fill("4")
        expect(page.get_by_text("Frame 4")).to_be_visible()
        page.wait_for_timeout(200)
        page.mouse.click(*to_screen_coordinates(page, (0.32, 0.5)))
        page.mouse.click(*to_screen_coordinates(page, BLUE))
        expect(page.locator("#goal")).to_have_class("ok")
        page.click("#propagate")
        expect(page.locator("#status")).to_have_text("every frame has its masks")
        page.fill("[name=vli]", "put it on this")
        page.select_option("[name=vli_roles]", "goal")
        page.click("#save")
        expect(page.locator("#progress")).to_contain_text("1 of 2")
        expect(page.locator("[name=vli]")).to_have_value("")
        expect(page.locator("#target")).to_have_attribute("aria-pressed", "true")
        page.close()
    with serve_annotation_page() as link, closing(WebSocketClient(link)) as page:
        assert get_field_values(page.state)["episode"] == "1"
        page.click_object("target", (0.2, 0.5))
        page.press_button("propagate")
        page.wait_for_message("every frame")
        page.set_field("frame", "5")
        page.send_click("target", BLUE)  # Corrects the track from frame 5 on.
        page.press_button("propagate")
        page.press_button("save")
        page.wait_for_message("all done")

    first, second = Dataset(output_directory, tmp_path).episodes
    assert get_target_positions(first) == pytest.approx(0.2 + 0.03 * np.arange(8), abs=0.01)
    assert get_target_positions(second) == pytest.approx(get_target_positions(first)[:5] + [0.75] * 3, abs=0.01)
    assert first.get_annotation(0, 1).prompts_by_mode["vli"] == [("put it on this", ("goal",))]
    assert hash_files(dataset_directory) == initial_hashes

    options = {"preset": "small", "steps": 2, "batch_size": 4, "device": "cpu"}
    run_training(TrainConfig((output_directory,), tmp_path / "run", **options))
    assert Policy.load(tmp_path / "run").roles == ("target", "goal")

    shutil.rmtree(dataset_directory)
    columns["action"] = np.ones((16, 2))
    write_dataset(dataset_directory, "v3.0", [8, 8], columns, ["top"], draw=draw_moving_square)
    with pytest.raises(UserError, match="annotate it again"):
        Dataset(output_directory, tmp_path)
