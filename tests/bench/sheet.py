"""Draws docs/masks.jpg: the mask of every role in each of the 25 tasks and the five unseen suites."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dvla.results.suites import PAPER_SUITES, STOCK_SUITES
from dvla.sim.evaluation.rollout import RolloutSpec, reset_for_trial
from dvla.sim.evaluation.video_overlay import draw_masks
from dvla.sim.libero.layouts import SUITES
from dvla.sim.libero.renderer import IMAGE_SIZE
from dvla.sim.libero.sensors import ROBOT

OUTPUT_PATH = Path(__file__).parents[2] / "docs/masks.jpg"
COLUMN_COUNT = 6
ROW_COUNT = 5
ROBOT_COLOR = np.array([60, 220, 90])


def draw_tile(suite, task_id):
    environment = reset_for_trial(RolloutSpec(suite, task_id, 0, "vi", True), 0)
    image = environment.render_images()["base"]
    masks = environment.render_masks()
    image[masks[ROBOT]] = 0.6 * image[masks[ROBOT]] + 0.4 * ROBOT_COLOR
    masks_by_role = {}
    for role, names in environment.task.roles.items():
        masks_by_role[role] = [masks[name] for name in names]
    tile = Image.fromarray(draw_masks(image, masks_by_role))
    description = environment.task.name.replace("_", " ").removeprefix("pick up the ").partition(" and place")[0]
    caption = f"{suite} {task_id}\n{description}"
    ImageDraw.Draw(tile).text(
        (4, 218), caption, "white", ImageFont.load_default(11), stroke_width=2, stroke_fill="black"
    )
    return tile


def main():
    tiles = []
    for suite in PAPER_SUITES:
        task_ids = SUITES[suite].tasks if suite in STOCK_SUITES else [0]
        tiles += [draw_tile(suite, task_id) for task_id in task_ids]
    sheet = Image.new("RGB", (COLUMN_COUNT * IMAGE_SIZE, ROW_COUNT * IMAGE_SIZE))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, COLUMN_COUNT)
        sheet.paste(tile, (column * IMAGE_SIZE, row * IMAGE_SIZE))
    sheet.save(OUTPUT_PATH, quality=85)


if __name__ == "__main__":
    main()
