"""The suite names, task ids and slot names that stored evaluation results refer to."""

from typing import Literal, get_args

StockSuiteName = Literal["object", "spatial", "goal"]
ShuffledSuiteName = Literal["object-dist-shuffle", "object-target-swap", "object-swap-shuffle", "object-full-shuffle"]
SuiteName = Literal[StockSuiteName, ShuffledSuiteName, "spatial-zs", "spatial-zs-nine"]

STOCK_SUITES: tuple[str, ...] = get_args(StockSuiteName)  # With LIBERO's own layouts.
SHUFFLED_SUITES: tuple[str, ...] = get_args(ShuffledSuiteName)  # LIBERO-Object with permuted object positions.
PAPER_SUITES = (*STOCK_SUITES, *SHUFFLED_SUITES, "spatial-zs")
SLOT_NAMES = ("A", "B", "C", "D", "E", "F")  # The six object positions of LIBERO-Object.

# The names of LIBERO's task files, by LIBERO's task id. The missing ids are the tasks that the paper omits.
OBJECT_TASK_NAMES = {
    0: "pick_up_the_alphabet_soup_and_place_it_in_the_basket",
    1: "pick_up_the_cream_cheese_and_place_it_in_the_basket",
    2: "pick_up_the_salad_dressing_and_place_it_in_the_basket",
    3: "pick_up_the_bbq_sauce_and_place_it_in_the_basket",
    4: "pick_up_the_ketchup_and_place_it_in_the_basket",
    5: "pick_up_the_tomato_sauce_and_place_it_in_the_basket",
    6: "pick_up_the_butter_and_place_it_in_the_basket",
    7: "pick_up_the_milk_and_place_it_in_the_basket",
    8: "pick_up_the_chocolate_pudding_and_place_it_in_the_basket",
    9: "pick_up_the_orange_juice_and_place_it_in_the_basket",
}
SPATIAL_TASK_NAMES = {
    0: "pick_up_the_black_bowl_between_the_plate_and_the_ramekin_and_place_it_on_the_plate",
    1: "pick_up_the_black_bowl_next_to_the_ramekin_and_place_it_on_the_plate",
    3: "pick_up_the_black_bowl_on_the_cookie_box_and_place_it_on_the_plate",
    4: "pick_up_the_black_bowl_in_the_top_drawer_of_the_wooden_cabinet_and_place_it_on_the_plate",
    5: "pick_up_the_black_bowl_on_the_ramekin_and_place_it_on_the_plate",
    6: "pick_up_the_black_bowl_next_to_the_cookie_box_and_place_it_on_the_plate",
    7: "pick_up_the_black_bowl_on_the_stove_and_place_it_on_the_plate",
    8: "pick_up_the_black_bowl_next_to_the_plate_and_place_it_on_the_plate",
    9: "pick_up_the_black_bowl_on_the_wooden_cabinet_and_place_it_on_the_plate",
}
GOAL_TASK_NAMES = {
    1: "put_the_bowl_on_the_stove",
    2: "put_the_wine_bottle_on_top_of_the_cabinet",
    4: "put_the_bowl_on_top_of_the_cabinet",
    6: "put_the_cream_cheese_in_the_bowl",
    8: "put_the_bowl_on_the_plate",
    9: "put_the_wine_bottle_on_the_rack",
}
TASK_NAMES_BY_SUITE = {  # In the order of reports.
    "object": OBJECT_TASK_NAMES,
    "spatial": SPATIAL_TASK_NAMES,
    "goal": GOAL_TASK_NAMES,
    **dict.fromkeys(SHUFFLED_SUITES, OBJECT_TASK_NAMES),
    "spatial-zs": SPATIAL_TASK_NAMES,
    "spatial-zs-nine": SPATIAL_TASK_NAMES,
}
