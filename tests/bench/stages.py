"""Where a GPU's time goes: a chunk's three stages as separate CUDA graphs, and any call by kernel."""

import torch
from torch.profiler import ProfilerActivity


def profile_kernels(function, row_count):
    """Returns a table of the kernels that take the most time in one call of `function`."""
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    events = [event for event in events if event.device_time_total]
    rows = [(f"all {len(events)}", sum(x.count for x in events), sum(x.device_time_total for x in events))]
    rows += [(event.key[:100], event.count, event.device_time_total) for event in events[:row_count]]
    lines = [f"| {name} | {count} | {microseconds / 1e3:.2f} |" for name, count, microseconds in rows]
    return "\n".join(["| kernel | launches | ms |", "|---|---|---|", *lines])


def capture_graph(function):
    graph = torch.cuda.CUDAGraph()
    function()
    with torch.cuda.graph(graph):
        function()
    return graph


@torch.inference_mode()
def profile_stages(policy, observation):
    from triton.testing import do_bench

    model = policy.model
    batch = policy.inputs.collate([policy.inputs.preprocess_observation(*observation)], policy.device)
    batch = batch.pad_prompts(16)  # as `act` pads a short prompt
    noise = torch.randn(1, *policy.noise_shape, device=policy.device)
    sections = []
    with torch.autocast("cuda", policy.dtype, cache_enabled=False), torch._dynamo.config.patch(recompile_limit=256):
        image_tokens = model.vision(batch.images[0]).flatten(0, 1)[None]
        prefix = model.encode_prefix(batch)
        stages = {
            "vision": lambda: model.vision(batch.images[0]),
            "prefix and state": lambda: model.pi0.encode_prefix(
                image_tokens, batch.token_ids, batch.token_mask, batch.state
            ),
            "flow loop": lambda: model.pi0.sample_actions(prefix, noise),
        }
        for name, function in stages.items():
            graph = capture_graph(function)
            milliseconds = do_bench(graph.replay, return_mode="median")
            sections.append(f"{name}: {milliseconds:.2f} ms\n\n{profile_kernels(graph.replay, 12)}")
    return "\n\n".join(sections)
