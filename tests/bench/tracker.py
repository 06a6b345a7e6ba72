"""Compares the tracker with transformers' streaming SAM 2, on two objects with one click each, in the same precision.

Speeds are measured once both memory banks are full. --speed-only needs no simulator and no download: the frames and
the weights are random, which does not change the time.
"""

import argparse
import time

import numpy as np
import psutil
import torch
from torch.nn import functional as F

from dvla.grounding import Tracker
from dvla.grounding.mask_validation import find_interior_point
from dvla.grounding.sam2_model import StreamingSam2
from dvla.grounding.sam2_weights import REPOSITORY
from dvla.grounding.tracker import get_default_size
from dvla.utils.device import resolve_device, supports_bfloat16

WARMUP_FRAME_COUNT = 7  # Fills the memory banks.
TRANSFORMERS_DEFAULT_SIZE = 1024


def measure_frame_rate(track_frame, frames, timed_frame_count):
    """Returns the median frames per second of `track_frame`, which has already been prompted on `frames[0]`."""
    durations_s = []
    for frame in frames[1 : 1 + WARMUP_FRAME_COUNT + timed_frame_count]:
        start_s = time.perf_counter()
        track_frame(frame)
        durations_s.append(time.perf_counter() - start_s)
    return 1 / np.median(durations_s[WARMUP_FRAME_COUNT:])


def create_transformers_tracker(first_frame, masks, size, device, dtype, pretrained):
    """Clicks on each of `masks` in `first_frame`, and returns a function that tracks them into one more frame."""
    from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

    config = Sam2VideoConfig.from_pretrained(REPOSITORY) if pretrained else Sam2VideoConfig()
    config.image_size = size
    config.prompt_encoder_config.image_size = size
    config.vision_config.backbone_feature_sizes = [[size // stride, size // stride] for stride in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [size // 16, size // 16]
    model = Sam2VideoModel.from_pretrained(REPOSITORY, config=config) if pretrained else Sam2VideoModel(config)
    model = model.to(device, dtype).eval()
    session = Sam2VideoInferenceSession(
        inference_device=device, inference_state_device=device, video_storage_device=device, dtype=dtype
    )
    for object_id, mask in enumerate(masks):
        points = torch.tensor(find_interior_point(mask)).view(1, 1, 1, 2) * size / mask.shape[0]
        prompt = {"point_coords": points, "point_labels": torch.ones(1, 1, 1, dtype=torch.int32)}
        session.add_point_inputs(session.obj_id_to_idx(object_id), 0, prompt)
    session.obj_with_new_inputs = list(range(len(masks)))

    @torch.inference_mode()
    def track_frame(frame):
        pixels = torch.tensor(frame, device=device).permute(2, 0, 1)[None] / 57.0 - 2  # About SAM 2's normalization.
        pixels = F.interpolate(pixels, size, mode="bilinear")
        return (model(inference_session=session, frame=pixels[0]).pred_masks > 0).cpu()

    track_frame(first_frame)
    return track_frame


def click_objects(tracker, frame, masks):
    """Resets `tracker`, and adds an object for each of `masks` with one click."""
    tracker.reset()
    return [tracker.add("target", frame, point=find_interior_point(mask)) for mask in masks]


def compute_iou(first_mask, second_mask):
    union_area = (first_mask | second_mask).sum()
    return (first_mask & second_mask).sum() / union_area if union_area else 1.0


def measure_mean_iou(tracker, clip):
    tracked_objects = click_objects(tracker, clip.frames[0], clip.masks[0])
    ious = []
    for frame, true_masks in zip(clip.frames[1:], clip.masks[1:], strict=True):
        tracker.update(frame)
        for tracked_object, true_mask in zip(tracked_objects, true_masks, strict=True):
            ious.append(compute_iou(tracked_object.mask, true_mask))
    return np.mean(ious)


def print_speed_table(tracker, frames, first_masks, sizes, pretrained):
    device = tracker.network.device
    timed_frame_count = 30 if device.type == "cuda" else 3
    print("| input size | dvla, frames per second | transformers at its size | ratio |")
    print("|---|---|---|---|")
    for size in sizes:
        tracker.reset()
        tracker.size = get_default_size(frames[0].shape, device) if size == TRANSFORMERS_DEFAULT_SIZE else size
        for mask in first_masks:
            tracker.add("target", frames[0], mask=mask)
        dvla_fps = measure_frame_rate(tracker.update, frames, 3 * timed_frame_count)
        baseline = create_transformers_tracker(frames[0], first_masks, size, device, tracker.network.dtype, pretrained)
        baseline_fps = measure_frame_rate(baseline, frames, timed_frame_count)
        del baseline  # Frees its model before the next one is loaded.
        ratio = dvla_fps / baseline_fps
        print(f"| {tracker.size} | {dvla_fps:.2f} | {baseline_fps:.3f} at {size} | {ratio:.1f} |", flush=True)


def print_accuracy(tracker, title, clips):
    tracker.size = None
    ious = [measure_mean_iou(tracker, clip) for clip in clips]
    start_s = time.perf_counter()
    click_objects(tracker, clips[0].frames[0], clips[0].masks[0][:1])
    click_s = time.perf_counter() - start_s
    print(f"\n{title}: mean IoU {np.mean(ious):.3f} {np.round(ious, 2)}; a click takes {click_s:.2f} s", flush=True)


def print_memory_use(tracker, clip):
    tracker.size = 256
    click_objects(tracker, clip.frames[0], clip.masks[0])
    rss_mb = []
    for step in range(2000):
        tracker.update(clip.frames[abs(step % 16 - 8)])  # Plays the first nine frames backward and forward.
        rss_mb.append(psutil.Process().memory_info().rss / 1e6)
    print(f"\nMB after 100, 1,000 and 2,000 frames: {rss_mb[99]:.0f}, {rss_mb[999]:.0f}, {rss_mb[-1]:.0f}")


def benchmark_random_weights(device, sizes):
    from sam2.build_sam import build_sam2

    sam = build_sam2("configs/sam2.1/sam2.1_hiera_t.yaml", device="cpu").requires_grad_(False)
    dtype = torch.bfloat16 if supports_bfloat16(device) else torch.float32
    frames = np.random.default_rng(0).integers(0, 256, (40, 256, 256, 3), np.uint8)
    masks = np.zeros((2, 256, 256), bool)
    masks[0, 50:70, 50:70] = True
    masks[1, 150:170, 150:170] = True
    print_speed_table(Tracker(StreamingSam2(sam, device, dtype)), frames, masks, sizes, pretrained=False)


def benchmark_pretrained_weights(device, sizes):
    from clips import record_rollout_clip, render_small_object_clip

    tracker = Tracker.load(device=device)
    rollout_clips = [record_rollout_clip(task_index, 40 + task_index) for task_index in (0, 3, 4, 5, 6, 9)]
    first_clip = rollout_clips[0]
    print_speed_table(tracker, first_clip.frames, first_clip.masks[0], sizes, pretrained=True)
    small_object_clips = [render_small_object_clip(task_index, 1) for task_index in (2, 3, 5, 6, 7, 8, 9)]
    print_accuracy(tracker, "LIBERO at 256 px", rollout_clips)
    print_accuracy(tracker, "a 20 px object in 640x480", small_object_clips)
    print_memory_use(tracker, first_clip)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--speed-only", action="store_true")
    parser.add_argument(
        "--sizes", type=int, nargs="*", default=[TRANSFORMERS_DEFAULT_SIZE, 512], help="transformers' input sizes"
    )
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    if arguments.speed_only:
        benchmark_random_weights(device, arguments.sizes)
    else:
        benchmark_pretrained_weights(device, arguments.sizes)


if __name__ == "__main__":
    main()
