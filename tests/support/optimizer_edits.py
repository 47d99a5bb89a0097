"""Edits that mean the same on a plain AdamW or SGD and on an ElixirOptimizer around one."""

import copy
from collections import defaultdict

import torch


def _parameter(draw, optimizer):
    return draw.choice([parameter for group in optimizer.param_groups for parameter in group["params"]])


def _moment(draw, optimizer):
    """A parameter's state, and the key of its first moment, or None if it has not been updated yet."""
    state = optimizer.state.get(_parameter(draw, optimizer), {})
    return state, next((key for key in ("exp_avg", "momentum_buffer") if key in state), None)


def change_an_option(draw, optimizer):
    group = draw.choice(optimizer.param_groups)
    group[draw.choice(["lr", "weight_decay"])] = draw.choice([0.0, 0.003, 0.02])


def switch_momentum(draw, optimizer):
    group, momentum = draw.choice(optimizer.param_groups), draw.choice([0.0, 0.5, 0.9])
    group.update({"betas": (momentum, 0.99)} if "betas" in group else {"momentum": momentum})


def replace_the_groups(draw, optimizer):
    optimizer.param_groups = [{**group, "lr": draw.choice([0.003, 0.02])} for group in optimizer.param_groups]


def split_a_group(draw, optimizer):
    parameters = draw.choice(optimizer.param_groups)["params"]
    if len(parameters) > 1:
        optimizer.add_param_group({"params": [parameters.pop(draw.randrange(len(parameters)))], "lr": 0.005})


def merge_two_groups(draw, optimizer):
    if len(optimizer.param_groups) > 1:
        removed = optimizer.param_groups.pop(draw.randrange(len(optimizer.param_groups)))
        optimizer.param_groups[0]["params"].extend(removed["params"])


def clear_the_state(draw, optimizer):
    optimizer.state.clear()


def replace_the_state(draw, optimizer):
    optimizer.state = defaultdict(dict)


def forget_a_parameter(draw, optimizer):
    optimizer.state.pop(_parameter(draw, optimizer), None)


def scale_a_moment(draw, optimizer):
    state, key = _moment(draw, optimizer)
    if key:
        state[key].mul_(0.5)


def replace_a_moment(draw, optimizer):
    state, key = _moment(draw, optimizer)
    if key:
        state[key] = torch.full_like(state[key], 0.01)


def advance_a_step_count(draw, optimizer):
    state, _ = _moment(draw, optimizer)
    if "step" in state:
        state["step"] += 3


def load_an_edited_state(draw, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.004
    saved["state"].pop(draw.randrange(len(saved["param_groups"][0]["params"])), None)
    optimizer.load_state_dict(saved)


EDITS = (
    change_an_option,
    switch_momentum,
    replace_the_groups,
    split_a_group,
    merge_two_groups,
    clear_the_state,
    replace_the_state,
    forget_a_parameter,
    scale_a_moment,
    replace_a_moment,
    advance_a_step_count,
    load_an_edited_state,
)


def edit_optimizer(draw, optimizer):
    """Apply one edit, or none. Every rank passes a `random.Random` in the same state.

    Every parameter stays in some group, so clipping covers the same gradients. An SGD needs room for momentum.
    """
    if draw.random() < 0.7:
        draw.choice(EDITS)(draw, optimizer)
