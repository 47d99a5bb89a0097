"""8-bit AdamW, against the optimizers of bitsandbytes and torchao on fp32 masters."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import models
from elixir_planner import ElixirError, search
from elixir_runtime import ElixirModule, ElixirOptimizer, check, gpu_device, load_checkpoint, save_checkpoint, seed_all
from elixir_runtime.api.module import runtime_of
from elixir_runtime.memory import blockwise
from elixir_runtime.optim.kernels import adam
from followers import Follower, every_route, train
from parity import roomiest, thorough, tightest, world, wrap
from ranks import on_ranks, run_ranks

bnb = pytest.importorskip("bitsandbytes")
CHECKPOINT = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1-8bit"
_OPTIONS = {"lr": 1e-2, "eps": 1e-6, "weight_decay": 0.1}


class Net(nn.Sequential):
    """Its matrices are a whole number of blocks, not a whole number, and too small for 8 bits."""

    def __init__(self):
        super().__init__(nn.Linear(32, 136), nn.Tanh(), nn.Linear(136, 33), nn.Tanh(), nn.Linear(33, 4))

    def forward(self, x):
        return super().forward(x).float().square().mean()


def bitsandbytes(parameters):
    return bnb.optim.AdamW8bit(parameters, **_OPTIONS)


def torchao(parameters):
    return pytest.importorskip("torchao.optim").AdamW8bit(parameters, **_OPTIONS)


def torchao_adam(parameters):
    return pytest.importorskip("torchao.optim").Adam8bit(parameters, **_OPTIONS)


def _distance(first, second):
    return sum((first[name].cpu() - second[name].cpu()).square().sum() for name in first) ** 0.5


@pytest.mark.parametrize(
    ("make_optimizer", "make_plan", "precision"),
    [
        (bitsandbytes, tightest, "bf16"),
        (torchao, every_route, "bf16"),
        thorough(torchao_adam, tightest, None),
        thorough(torchao, every_route, "fp16"),
        thorough(bitsandbytes, roomiest, None),
    ],
)
@on_ranks(1, 2, 3)
def test_it_follows_the_librarys_own_optimizer(make_optimizer, make_plan, precision):
    """A value halfway between two codes may go either way, so the measure is the distance to 32-bit state."""
    model, optimizer = wrap(Net, make_plan, optimizer=make_optimizer, max_norm=0.1, precision=precision)
    library = Follower(model, make_optimizer)
    exact = Follower(
        model, lambda ps: (torch.optim.Adam if "adam" in make_optimizer.__name__ else torch.optim.AdamW)(ps, **_OPTIONS)
    )
    train(model, optimizer, range(6), library, exact)
    assert _distance(model.state_dict(), library.weights) < 0.2 * _distance(exact.weights, library.weights)

    engine = runtime_of(model).engine
    narrow = {slot.name for slot in engine.slots if slot.flat_param.state[0].dtype == torch.uint8}
    assert narrow == ({"0.weight", "2.weight"} if make_optimizer is bitsandbytes else {"0.weight"})
    assert engine.memory.held_bytes["host"] == sum(c.footprint(world()).host_bytes for c in model.plan.chunks)


@pytest.mark.gpu
@pytest.mark.parametrize("make_optimizer", [bitsandbytes, torchao])
@on_ranks(1)
def test_the_fused_kernels_follow_the_library_on_a_gpu(make_optimizer):
    """With the state on the device, streamed through it in many tiles, and updated by the CPU."""

    def build():
        return nn.Sequential(nn.Linear(32, 512), models.Stack(3, width=512))

    model, optimizer = wrap(build, every_route, optimizer=make_optimizer, max_norm=0.1, precision="bf16")
    library, exact = Follower(model, make_optimizer), Follower(model, lambda ps: torch.optim.AdamW(ps, **_OPTIONS))
    train(model, optimizer, range(6), library, exact)
    assert _distance(model.state_dict(), library.weights) < 0.2 * _distance(exact.weights, library.weights)
    narrow = {chunk.placement for chunk in model.plan.chunks if chunk.storage.state_codec == "8bit"}
    assert len(narrow) == 3
    assert all(adam.find_kernel(device, torch.bfloat16, True) for device in (gpu_device(), torch.device("cpu")))


@pytest.mark.parametrize("make_optimizer", [bitsandbytes, torchao])
@on_ranks(2)
def test_state_dicts_go_to_the_library_and_back(make_optimizer):
    model, optimizer = wrap(Net, every_route, optimizer=make_optimizer, max_norm=0.1)
    optimizer.param_groups[0]["weight_decay"] = 0  # bitsandbytes' GPU kernel may apply it after the update.
    train(model, optimizer, range(3))
    library = Follower(model, make_optimizer)
    library.optimizer.load_state_dict(optimizer.state_dict())
    optimizer.state.clear()
    optimizer.load_state_dict(library.optimizer.state_dict())
    train(model, optimizer, [3], library)  # The weights of one step come from the state before it is rounded.
    torch.testing.assert_close(dict(model.state_dict()), library.weights, check_device=False)


@on_ranks(2)
def test_the_state_can_be_read_and_edited_as_values():
    model, optimizer = wrap(Net, every_route, optimizer=bitsandbytes)
    train(model, optimizer, range(2))
    saved, mean = optimizer.state_dict()["state"][2], optimizer.state[model.module[2].weight]["state1"]
    values = bnb.functional.dequantize_blockwise(saved["state1"], None, saved["absmax1"], saved["qmap1"], blocksize=256)
    torch.testing.assert_close(mean.cpu(), values, rtol=1e-6, atol=0)
    mean.zero_()
    assert values.any() and not optimizer.state_dict()["state"][2]["absmax1"].any()


def _resume(source, target, make_plan):
    """Every rank has the same batch, so that the world size changes nothing."""
    model, optimizer = wrap(Net, make_plan, optimizer=bitsandbytes, precision="bf16", gradient_dtype="fp32")
    load_checkpoint(source, model, optimizer)
    save_checkpoint(target, model, optimizer)
    loaded = [
        {key: torch.as_tensor(v).tolist() for key, v in e.items()} for e in optimizer.state_dict()["state"].values()
    ]
    model(torch.linspace(-1, 1, 256).view(8, 32)).backward()
    optimizer.step()
    return loaded, torch.cat([value.flatten() for value in model.state_dict().values()]).tolist()


def test_a_checkpoint_has_8_bits_and_resumes_on_other_world_sizes(tmp_path):
    """Two ranks saved the fixture, after three steps."""
    state, weights = run_ranks(3, _resume, CHECKPOINT, tmp_path / "three", every_route)[0]
    same_state, same_weights = run_ranks(1, _resume, tmp_path / "three", tmp_path / "one", roomiest)[0]
    assert state == same_state and state[0]["step"] == 3 and any(state[0]["absmax1"])
    torch.testing.assert_close(torch.tensor(weights), torch.tensor(same_weights))
    tensors = json.loads((tmp_path / "one" / "elixir-checkpoint.json").read_text())["tensors"]
    assert tensors["optimizer/2.weight/state1"]["dtype"] == "uint8"
    assert tensors["optimizer/2.weight/state1/scales"]["shape"] == [18]


def test_check_compares_it_with_the_library():
    net = Net()
    report = check(net, models.features(), optimizer=bnb.optim.AdamW(net.parameters(), optim_bits=8), solver="greedy")
    assert report.plan.optimizer.name == "AdamW8bit"


def test_the_tables_are_those_of_the_libraries():
    for moment, signed in enumerate((True, False)):
        assert torch.equal(blockwise.table(moment), bnb.functional.create_dynamic_map(signed=signed))


def test_the_name_plans_for_bitsandbytes_and_a_mismatch_is_refused():
    net = Net()
    named, given = (
        search(net, models.features(), optimizer=o, solver="greedy")
        for o in ("adamw-8bit", bitsandbytes(net.parameters()))
    )
    assert named == given and named.optimizer.name == "AdamW8bit"
    model, _ = wrap(Net, roomiest, optimizer=bitsandbytes)
    with pytest.raises(ElixirError, match="keeps 32-bit state for 0.weight.*search"):
        ElixirOptimizer(model, torch.optim.AdamW(model.parameters()))
    model, _ = wrap(Net, roomiest)
    with pytest.raises(ElixirError, match="keeps 8-bit state for 0.weight.*search"):
        ElixirOptimizer(model, bitsandbytes(model.parameters()))


@pytest.mark.parametrize("name", ["adamw_bnb_8bit", thorough("paged_adamw_8bit"), thorough("adamw_torch_8bit")])
def test_the_trainers_names_give_8_bit_state(name, tmp_path, monkeypatch):
    """For bitsandbytes, the Trainer asks for 32 bits for embeddings."""
    from transformers import TrainingArguments

    from elixir_runtime import ElixirTrainer

    monkeypatch.setattr(bnb.optim.GlobalOptimManager, "_instance", None)
    seed_all(0)
    llama = models.llama(hidden_size=64, num_hidden_layers=1)
    rows = [{key: value[0] for key, value in models.tokens(step).items()} for step in range(8)]
    arguments = TrainingArguments(tmp_path, max_steps=2, optim=name, report_to=[], save_strategy="no")
    trainer = ElixirTrainer(llama, arguments, train_dataset=rows, solver="greedy")
    trainer.train()
    slots = trainer.optimizer._engine.slots
    dtypes = {slot.name.split(".")[-2]: slot.flat_param.state[1].dtype for slot in slots}
    assert (dtypes["up_proj"], dtypes["norm"]) == (torch.uint8, torch.float32)
    assert dtypes["embed_tokens"] == (torch.uint8 if "torch" in name else torch.float32)
    assert all(slot.flat_param.state[1].any() for slot in slots)


@pytest.mark.parametrize("by_module", [False, True])
def test_an_exempted_parameter_keeps_its_32_bits_through_replan(by_module, monkeypatch):
    monkeypatch.setattr(bnb.optim.GlobalOptimManager, "_instance", None)
    net, manager = Net(), bnb.optim.GlobalOptimManager.get_instance()
    if by_module:
        manager.register_module_override(net[0], "weight", {"optim_bits": 32})
    else:
        manager.override_config(net[0].weight, "optim_bits", 32)
    plain = bitsandbytes(net.parameters())
    model = ElixirModule(net, roomiest(net, models.features(), optimizer=plain))
    optimizer = ElixirOptimizer(model, plain)
    train(model, optimizer, range(2))
    state, overridden = optimizer.state_dict()["state"], dict(manager.pid2config)
    model.replan(solver="greedy")
    torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)
    assert (state[0]["state1"].dtype, state[2]["state1"].dtype) == (torch.float32, torch.uint8)
    assert manager.pid2config == overridden


def test_another_8_bit_optimizer_gets_whole_parameters_and_resumes(tmp_path):
    model, optimizer = wrap(Net, every_route, optimizer=bnb.optim.Lion8bit, precision="bf16")
    library = Follower(model, bnb.optim.Lion8bit, None)
    train(model, optimizer, range(2), library)
    save_checkpoint(tmp_path, model, optimizer)
    model, optimizer = wrap(Net, roomiest, optimizer=bnb.optim.Lion8bit, precision="bf16")
    load_checkpoint(tmp_path, model, optimizer)
    train(model, optimizer, [2], library)
    torch.testing.assert_close(dict(model.state_dict()), library.weights, rtol=0, atol=0, check_device=False)


def test_state_that_no_plan_counts_or_no_checkpoint_holds_is_refused():
    net, ao = Net(), pytest.importorskip("torchao.optim")
    for kind, cause in ((bnb.optim.PagedLion8bit, "paged memory"), (ao.AdamW4bit, "OptimState4bit.*no checkpoint")):
        with pytest.raises(ElixirError, match=f"{kind.__name__} cannot be sharded: .*{cause}.*AdamW8bit"):
            search(net, models.features(), optimizer=kind(net.parameters()))
