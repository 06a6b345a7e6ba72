"""The tracker, with SAM 2's real weights, and with a fake network where a test needs a specific failure."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch
from support.fake_tracker import make_color_tracker, make_frame
from torch.nn import functional as F

from dvla import Instruction, Policy, UserError
from dvla.grounding import Tracker
from dvla.grounding.mask_validation import find_interior_point, validate_mask
from dvla.grounding.sam2_model import MEMORY_FRAME_COUNT, PIXEL_MEAN, PIXEL_STD, POINTER_COUNT, StreamingSam2
from dvla.grounding.sam2_weights import REPOSITORY, load_sam
from dvla.sim.evaluation.rollout import RolloutOptions, RolloutSpec, reset_for_trial, run_rollout
from dvla.sim.evaluation.simulated_user import load_tracker

RED = (220, 30, 30)
MILK_ROLLOUT = RolloutSpec("object", 7, 0, "vi", True)


def compute_iou(first_mask, second_mask):
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


@pytest.fixture(scope="module")
def shared_tracker():
    return load_tracker(REPOSITORY, "cpu")


@pytest.fixture
def tracker(shared_tracker):
    shared_tracker.reset()
    shared_tracker.size = None
    return shared_tracker


@pytest.fixture(scope="module")
def clip():
    """Four simulated images in which the milk and the robot move, and each image's true masks by object name."""
    environment = reset_for_trial(MILK_ROLLOUT, 0)
    images = []
    true_masks = []
    for _ in range(4):
        images.append(environment.render_images()["base"])
        true_masks.append(environment.render_masks())
        environment.get_pose("milk_1")[1] += 0.02
        environment.step(np.array([1, -1, -1, 0, 0, 0, -1.0]))
    return images, true_masks


def test_adding_and_removing_objects_does_not_affect_the_others(tracker, clip):
    images, true_masks = clip
    milk_point = find_interior_point(true_masks[0]["milk_1"])
    only_object = tracker.add("target", images[0], point=milk_point)
    single_object_masks = {index: tracker.update(images[index])["target"] for index in (1, 2, 3)}
    tracker.remove(only_object)

    target = tracker.add("target", images[0], point=milk_point)
    tracker.update(images[1])
    rows, columns = np.nonzero(true_masks[0]["basket_1"])
    basket_box = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    tracker.add("goal", images[0], box=basket_box)  # On an older frame, as a user's click would be.
    tracker.add("robot", images[1], point=[(128, 40), (130, 70), (112, 10)])
    for index in (2, 3):
        masks = tracker.update(images[index])
        assert compute_iou(masks["target"], single_object_masks[index]) > 0.98
        assert compute_iou(masks["target"], true_masks[index]["milk_1"]) > 0.9
        assert compute_iou(masks["goal"], true_masks[index]["basket_1"]) > 0.9
        assert compute_iou(tracker.robot_mask, true_masks[index]["robot"]) > 0.7
    assert Instruction(**masks).mode == "vi"
    assert masks["target"] is target.mask

    tracker.add("target", images[3], mask=true_masks[3]["butter_1"])
    assert len(tracker.update(images[3])["target"]) == 2


def test_negative_points_remove_part_of_a_mask(tracker):
    image = make_frame(0, (256, 256), (0.4, 0.5), (0.595, 0.5))  # Two adjacent squares.
    target = tracker.add("target", image, box=(77, 103, 177, 153))
    assert target.mask[128, 100]
    assert target.mask[128, 155]
    tracker.update(image.copy())
    tracker.refine(target, point=(100, 128), negative=[(155, 128), (160, 140)])
    assert target.mask[128, 100]
    assert not target.mask[128, 155]
    assert not tracker.update(image)["target"][128, 155]


def run_reference_step(sam, image, memory_bank):
    """Returns the logits and pointer of the sam2 package's own `track_step` at input size 256. Modifies `sam`."""
    sam.image_size = 256
    sam.sam_image_embedding_size = 16
    sam.max_obj_ptrs_in_encoder = 16
    sam.num_maskmem = MEMORY_FRAME_COUNT
    sam.maskmem_tpos_enc = torch.nn.Parameter(sam.maskmem_tpos_enc[[*range(MEMORY_FRAME_COUNT - 1), -1]])

    position_embeddings = [sam.memory_encoder.position_encoding(torch.empty(1, 1, 16, 16))]
    frame_outputs = [
        {"obj_ptr": pointer[None], "maskmem_pos_enc": position_embeddings, "maskmem_features": None}
        for pointer in memory_bank.pointers
    ]
    for index, frame in enumerate(memory_bank.frames):
        frame_outputs[index]["maskmem_features"] = frame.T.reshape(1, 64, 16, 16)
    frame_index = POINTER_COUNT
    earlier_outputs = {
        "cond_frame_outputs": {0: frame_outputs[0]},
        "non_cond_frame_outputs": {frame_index - age: frame_outputs[age] for age in range(1, POINTER_COUNT)},
    }

    pixels = F.interpolate(torch.tensor(image).permute(2, 0, 1)[None].float(), 256)
    pixels = (pixels - torch.tensor(PIXEL_MEAN)[:, None, None]) / torch.tensor(PIXEL_STD)[:, None, None]
    with torch.inference_mode():
        _, *features = sam._prepare_backbone_features(sam.forward_image(pixels))
        output = sam.track_step(frame_index, False, *features, None, None, earlier_outputs, 99, run_mem_encoder=False)
    return output["pred_masks"][0], output["obj_ptr"]


def test_memory_attention_matches_the_sam2_package(clip):
    images, true_masks = clip
    sam = load_sam(REPOSITORY)
    network = StreamingSam2(sam, torch.device("cpu"), torch.float32)
    tracker = Tracker(network, size=256)
    goal = tracker.add("goal", images[0], mask=true_masks[0]["basket_1"])
    tracker.update(images[1])
    tracker.update(images[2])
    with torch.inference_mode():
        actual = network.track_objects(network.encode_image(images[3]), [goal._memory_bank])
    expected = run_reference_step(sam, images[3], goal._memory_bank)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_occluded_object_is_not_replaced_by_an_identical_one(tracker):
    def draw_discs(is_target_visible):
        y, x = np.mgrid[:256, :256]
        image = np.full((256, 256, 3), 200, np.uint8)
        image[np.hypot(x - 170, y - 128) < 16] = RED
        if is_target_visible:
            image[np.hypot(x - 80, y - 128) < 16] = RED
        return image

    target = tracker.add("target", draw_discs(is_target_visible=True), point=(80, 128))
    for is_target_visible in (True, False, False, False, True):
        mask = tracker.update(draw_discs(is_target_visible))["target"]
        assert (target.status == "ok") == is_target_visible
        assert mask[128, 80] == is_target_visible
        assert not mask[128, 170]


@pytest.mark.slow
def test_policy_succeeds_with_masks_from_clicks(tracker):
    result = run_rollout(Policy.load("small", device="cpu"), MILK_ROLLOUT, RolloutOptions(tracker=tracker))
    assert result["success"]
    assert 0.85 < result["mask_iou"] < 1


def test_lost_exploded_and_jumped_masks_are_reported_and_empty():
    tracker = make_color_tracker()
    target = tracker.add("target", make_frame(), point=(32, 48))
    displaced_frame = make_frame(red=(0.5, 0.85))
    for image, expected_status in (
        (make_frame(red=None), "lost"),
        (np.full((96, 128, 3), RED, np.uint8), "exploded"),
        (displaced_frame, "jumped"),
        (make_frame(), "ok"),
    ):
        mask = tracker.update(image)["target"]
        assert target.status == expected_status
        assert mask.any() == (expected_status == "ok")
    tracker.update(displaced_frame)
    assert tracker.refine(target, point=(64, 80)).status == "ok"
    assert tracker.update(displaced_frame)["target"][80, 64]


def test_validation_removes_a_tiny_component_and_keeps_two_large_ones():
    expected = np.zeros((99, 99), bool)
    expected[10:20, 10:15] = True
    expected[10:20, 17:20] = True
    noisy_mask = expected.copy()
    noisy_mask[90, 90] = True
    actual, _ = validate_mask(noisy_mask)
    assert np.array_equal(actual, expected)


def measure_tensor_bytes():
    """Sums the storages of all live tensors, which tracemalloc does not trace. A view counts as its whole storage."""
    storages = [value.untyped_storage() for value in gc.get_objects() if type(value) is torch.Tensor]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def test_memory_is_bounded_and_each_frame_is_encoded_once():
    tracker = make_color_tracker()
    for role, x in (("target", 32), ("goal", 96)):
        tracker.add(role, make_frame(), point=(x, 48))
    tensor_bytes = []
    traced_bytes = []
    tracemalloc.start()
    try:
        for frame_indices in (range(1, 51), range(51, 501)):
            for frame_index in frame_indices:
                tracker.update(make_frame(frame_index))
            gc.collect()
            tensor_bytes.append(measure_tensor_bytes())
            traced_bytes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert [tracked.status for tracked in tracker.objects] == ["ok", "ok"]
    assert tensor_bytes[1] <= tensor_bytes[0]
    assert traced_bytes[1] < traced_bytes[0] + 100_000
    assert tracker.network.encode_count == 501


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tracker: tracker.add("obstacle", make_frame(), point=(1, 1)), "unknown role"),
        (lambda tracker: tracker.add("goal", make_frame()), "needs a point"),
        (lambda tracker: tracker.add("goal", make_frame(), point=(48, 100)), "outside the image"),
        (lambda tracker: tracker.add("goal", make_frame(), point=(np.nan, 1)), "outside the image"),
        (lambda tracker: tracker.add("goal", make_frame(), box=(1, 2, 3)), "left, top"),
        (lambda tracker: tracker.update(make_frame() / 255), "uint8"),
        (lambda tracker: tracker.update(make_frame(0, (50, 50))), "reset"),
        (lambda tracker: tracker.remove("target"), "not in this tracker"),
        (lambda _: Tracker.load(__file__), "not SAM 2.1"),
        (lambda _: Tracker.load("absent.pt"), "no SAM 2 weights"),
    ],
)
def test_invalid_input_is_rejected_and_preserves_the_state(call, message):
    tracker = make_color_tracker()
    target = tracker.add("target", make_frame(), point=(32, 48))
    with pytest.raises((UserError, FileNotFoundError), match=message):
        call(tracker)
    assert tracker.objects == [target]
    assert tracker.update(make_frame())["target"].any()


def test_restore_snapshot_restores_objects_and_their_tracking_state():
    tracker = make_color_tracker()
    target = tracker.add("target", make_frame(), point=(32, 48))
    original_mask = target.mask.copy()
    snapshot = tracker.create_snapshot()
    for _ in range(2):  # A snapshot is reusable.
        tracker.refine(target, point=(96, 48), discard_mask=True)
        assert target.mask[48, 96]
        assert not target.mask[48, 32]
        tracker.add("goal", make_frame(), point=(96, 48))
        tracker.remove(target)
        assert np.array_equal(snapshot[target].mask, original_mask)

        tracker.restore_snapshot(snapshot)
        assert tracker.objects == [target]
        assert np.array_equal(target.mask, original_mask)
        assert np.array_equal(tracker.update(make_frame(1))["target"], original_mask)


def test_lost_object_stays_empty_until_refined():
    tracker = make_color_tracker()
    target = tracker.add_lost_object("target", (96, 128))
    assert not tracker.update(make_frame())["target"].any()
    assert target.status == "lost"
    assert tracker.refine(target, point=(32, 48)).status == "ok"
