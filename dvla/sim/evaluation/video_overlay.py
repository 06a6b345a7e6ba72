"""Draws a video frame: both cameras, with the instruction's masks and prompt."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import binary_dilation

from dvla.instruction import Instruction

ROLE_COLORS = {"target": (255, 45, 140), "goal": (0, 190, 255), "reference": (255, 200, 0)}  # RGB
BANNER_COLOR = (22, 24, 30)
TEXT_COLOR = (240, 240, 240)
BANNER_HEIGHT_PX = 32
TEXT_MARGIN_PX = 10
MAX_FONT_SIZE = 15


def draw_masks(image: np.ndarray, masks_by_role: Mapping[str, Sequence[np.ndarray]]) -> np.ndarray:
    """Returns a copy of the RGB `image` (H, W, 3) with each mask (H, W) tinted and outlined in its role's color."""
    image = image.copy()
    for role, masks in masks_by_role.items():
        for mask in masks:
            outline = binary_dilation(mask, iterations=2) & ~mask
            image[mask] = 0.7 * image[mask] + 0.3 * np.array(ROLE_COLORS[role])
            image[outline] = ROLE_COLORS[role]
    return image


def draw_frame(images: Mapping[str, np.ndarray], instruction: Instruction, label: str) -> np.ndarray:
    """Returns the cameras' `images` side by side, with the masks drawn, under a banner with `label` and the prompt."""
    annotated_images = {**images, "base": draw_masks(images["base"], instruction.masks)}
    views = Image.fromarray(np.hstack(list(annotated_images.values())))
    frame = Image.new("RGB", (views.width, views.height + BANNER_HEIGHT_PX), BANNER_COLOR)
    frame.paste(views, (0, BANNER_HEIGHT_PX))
    text = f'{label}   "{instruction.prompt}"'
    text_width = ImageFont.load_default(MAX_FONT_SIZE).getlength(text)
    fitting_size = MAX_FONT_SIZE * (frame.width - 2 * TEXT_MARGIN_PX) / text_width
    font = ImageFont.load_default(int(min(MAX_FONT_SIZE, fitting_size)))
    ImageDraw.Draw(frame).text((TEXT_MARGIN_PX, BANNER_HEIGHT_PX / 2), text, TEXT_COLOR, font, anchor="lm")
    return np.asarray(frame)
