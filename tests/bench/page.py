"""Times clicks on the real page, from the release to the mask on screen, and records docs/page.gif."""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.web_client import launch_robot_script, to_screen_coordinates

from dvla.grounding.mask_validation import find_interior_point
from dvla.sim.evaluation.rollout import RolloutSpec, reset_for_trial

GIF_PATH = Path(__file__).parents[2] / "docs/page.gif"
GIF_SIZE_PX = (800, 520)
GIF_FRAME_DURATION_MS = 180
# Sets window.latencyMs to the time from the next click until the role's mask is drawn.
START_TIMER_SCRIPT = """role => {
  window.latencyMs = 0;
  addEventListener('pointerup', () => {
    const startTime = performance.now();
    const stopTimer = () => window.latencyMs = performance.now() - startTime;
    const poll = () => requestAnimationFrame(document.getElementById(role).className === 'ok' ? stopTimer : poll);
    poll();
  }, {once: true, capture: true});
}"""


def render_masks(layout_index):
    return reset_for_trial(RolloutSpec("object-full-shuffle", 7, layout_index, "vi", True), 0).render_masks()


def take_screenshot(page, click_position=None):
    image = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    if click_position:
        ImageDraw.Draw(image).circle(click_position, 13, outline="white", width=3)
    return image.resize(GIF_SIZE_PX, Image.Resampling.LANCZOS)


def time_click(page, role, mask):
    """Clicks inside `mask`. Returns the latency in milliseconds, and the click's position on the screen."""
    position = to_screen_coordinates(page, np.add(find_interior_point(mask), 0.5) / len(mask))
    page.evaluate(START_TIMER_SCRIPT, role)
    page.mouse.click(*position)
    return page.wait_for_function("() => window.latencyMs").json_value(), position


def record_run(page, masks):
    """Clicks a target and a goal, runs the policy, and returns the screenshots."""
    frames = [take_screenshot(page)] * 5
    for role, name in (("target", "orange_juice_1"), ("goal", "basket_1")):
        latency_ms, position = time_click(page, role, masks[name])
        print(f"{role}, on a frame that was already encoded: {latency_ms:.0f} ms")
        frames += [take_screenshot(page, position)] * 6
    page.click("#start")
    while page.text_content("#status") in ("", "starting"):
        frames.append(take_screenshot(page))
        page.wait_for_timeout(300)
    print(page.text_content("#status"))
    return frames + [take_screenshot(page)] * 10


def time_clicks_on_new_layouts(page):
    for layout_index in (1, 2, 3):
        masks = render_masks(layout_index)
        old_sequence_number = page.get_attribute("#view", "data-frame")
        page.click("#reset")
        page.wait_for_selector(f"#view:not([data-frame='{old_sequence_number}'])")
        page.click("#target")
        latency_ms, _ = time_click(page, "target", masks["milk_1"])
        print(f"target, on a new frame: {latency_ms:.0f} ms")


def write_gif(frames):
    color_sample = frames[len(frames) // 2].copy()
    color_sample.paste(frames[-1].crop((500, 260, 800, 520)), (0, 0))  # Adds the colors of the enabled buttons.
    palette = color_sample.quantize(255, Image.Quantize.FASTOCTREE)
    first_frame, *other_frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    first_frame.save(GIF_PATH, save_all=True, append_images=other_frames, duration=GIF_FRAME_DURATION_MS, loop=0)


def main():
    masks = render_masks(0)
    with launch_robot_script() as (_, link), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1000, "height": 650})
        page.goto(link)
        page.wait_for_selector("#view[data-frame]")
        frames = record_run(page, masks)
        time_clicks_on_new_layouts(page)
    write_gif(frames)


if __name__ == "__main__":
    main()
