"""Checks a plan from its JSON alone, sharing no code with the planner."""

import json
import math

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
MASTER_BYTES = {"float32": 0, "bfloat16": 2, "float16": 4}


def held_bytes(plan):
    """What one rank keeps on each tier for its chunks."""
    held, ranks = {"device": 0, "host": 0}, plan["nproc"]
    for chunk in plan["chunks"]:
        where, numel, item = chunk["placement"], chunk["numel"], ITEM_BYTES[chunk["dtype"]]
        held[where["weights"]] += item * numel // (ranks if where["zero"] >= 3 else 1)
        if chunk["trainable"]:
            state = MASTER_BYTES[chunk["dtype"]] + 4 * plan["optimizer"]["state_slots"]
            held[where["grads"]] += item * numel // (ranks if where["zero"] >= 2 else 1)
            held[where["state"]] += state * numel // (ranks if where["zero"] >= 1 else 1)
            if (where["update"], where["weights"]) == ("host", "device"):
                held["host"] += item * numel // ranks
    return held


def check_schedule(plan):
    """Paint each cache in 128-byte cells, and see that every stage finds its chunks whole."""
    painted = {
        "fetch": [None] * (plan["weight_cache_bytes"] // 128),
        "open": [None] * (plan["grad_cache_bytes"] // 128),
    }

    def cells(kind, index):
        chunk = plan["chunks"][index]
        tier, level = (chunk["placement"]["weights"], 3) if kind == "fetch" else (chunk["placement"]["grads"], 2)
        cached = tier == "host" or (plan["nproc"] > 1 and chunk["placement"]["zero"] >= level)
        return chunk["numel"] * ITEM_BYTES[chunk["dtype"]] // 128 if cached else 0

    reduced = set()
    for each in plan["passes"]:
        for action in each["actions"]:
            kind, index = action["kind"], action["index"]
            if kind in painted:
                for cell in range(cells(kind, index)):
                    assert painted[kind][action["offset_bytes"] // 128 + cell] is None
                    painted[kind][action["offset_bytes"] // 128 + cell] = index
            elif kind == "compute":
                for cache, needed in (("fetch", "uses"), ("open", "grads")):
                    assert all(painted[cache].count(c) == cells(cache, c) for c in each["stages"][index][needed])
            else:
                cache = "fetch" if kind == "release" else "open"
                painted[cache] = [None if cell == index else cell for cell in painted[cache]]
                reduced |= {index} if kind == "reduce" else set()
    assert reduced == {index for index, chunk in enumerate(plan["chunks"]) if chunk["trainable"]}


def check_plan(text, model, device_bytes, host_bytes):
    plan = json.loads(text)
    listed = [(m["name"], tuple(m["shape"]), c["trainable"]) for c in plan["chunks"] for m in c["members"]]
    assert sorted(listed) == sorted((n, tuple(p.shape), p.requires_grad) for n, p in model.named_parameters())
    for chunk in plan["chunks"]:
        taken = [i for m in chunk["members"] for i in range(m["offset"], m["offset"] + math.prod(m["shape"]))]
        assert len(set(taken)) == len(taken) and max(taken) < chunk["numel"] and chunk["numel"] % plan["nproc"] == 0
    check_schedule(plan)
    held, predicted = held_bytes(plan), plan["predicted"]
    shared = sum(plan[f"{name}_bytes"] for name in ("weight_cache", "grad_cache", "staging", "buffer"))
    assert held["device"] + shared + max(predicted["activation_bytes"]) == predicted["device_bytes"] <= device_bytes
    on_host = (held["host"] + sum(block["host_bytes"] for block in plan["blocks"])) * plan["ranks_per_host"]
    assert on_host == predicted["host_bytes"] <= host_bytes
    compute = sum(stage["seconds"] for each in plan["passes"] for stage in each["stages"])
    assert predicted["step_seconds"] >= max(plan["accumulation"] * compute, predicted["bound_seconds"]) * (1 - 1e-9)
