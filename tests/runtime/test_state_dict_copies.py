"""Whole copies of a wrapped model's weights: those that it saves itself from, and those in a state dict."""

import copy
import pickle
import warnings
import weakref

import pytest
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import mesh_models
import models
from parity import placed, wrap
from ranks import on_ranks
from resumable import assert_same


def train(model, optimizer, batch):
    model.forward_backward(batch)
    optimizer.step()
    optimizer.zero_grad()


@on_ranks(2)
def test_the_inner_model_saves_itself_on_one_rank(tmp_path):
    model, optimizer = wrap(mesh_models.llama, placed(), models.tokens(), precision="bf16")
    train(model, optimizer, models.tokens())
    if models.rank() == 0:
        model.module.save_pretrained(tmp_path / "own")
        pickle.loads(pickle.dumps(copy.deepcopy(model.module))).save_pretrained(tmp_path / "copy")
    dist.barrier()
    trained = dict(model.state_dict())
    assert_same(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "own").state_dict()), trained)
    rounded = {key: values.bfloat16() for key, values in trained.items()}
    assert_same(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "copy").state_dict()), rounded)
    train(model, optimizer, models.tokens())
    model.close()


@on_ranks(2)
def test_an_edit_of_a_state_dict_arrives_or_is_warned_of():
    model, _ = wrap(models.Stack, placed())
    with warnings.catch_warnings(action="error"):
        model.module.state_dict()["head.bias"].fill_(1)
        state = model.state_dict()
        assert (state["head.bias"] == 1).all()
        state["head.bias"].fill_(2)
        model.load_state_dict(state)
        model(models.features())
    storage = weakref.ref(model.state_dict()["head.weight"].zero_().untyped_storage())
    assert storage() is None
    with pytest.warns(UserWarning, match=r"'head.weight'\] was edited.*load_state_dict"):
        model(models.features())
    with warnings.catch_warnings(action="error"):
        model(models.features())
    model.close()
