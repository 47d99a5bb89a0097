"""The batch that the integrations plan for is the one that needs the most memory."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import models
from elixir_runtime.integrations.samples import longest_batch
from parity import least_bytes


def collate(rows, multiple=1, limit=256):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row[:limit]) for row in rows], batch_first=True)
    ids = torch.nn.functional.pad(ids, (0, -ids.shape[1] % multiple))
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids}


def planned(lengths, size, **options):
    return longest_batch(DataLoader([[1] * n for n in lengths], size, collate_fn=partial(collate, **options)))


@pytest.mark.parametrize(
    ("lengths", "size", "multiple", "tokens"),
    [
        ([256, 9, 256, 200, 256], 2, 1, [256, 200]),
        ([*range(300, 320), 9], 2, 1, [256, 9]),
        ([256, 250, 9], 1, 64, [250]),
        ([256, 250, 9], 1, 1, [256]),
        ([256] * 3, 2, 1, [256, 256]),
    ],
    ids=["cut in the data", "cut by the collator", "padded to a multiple", "alone", "all alike"],
)
def test_it_has_padding_if_a_batch_of_its_shape_can(lengths, size, multiple, tokens):
    mask = planned(lengths, size, multiple=multiple)["attention_mask"]
    assert mask.shape == (size, 256) and mask.sum(1).tolist() == tokens


def test_padding_takes_memory():
    model = models.llama(num_hidden_layers=1)
    batches = (planned(lengths, 2) for lengths in ([256, 256, 255], [256, 256]))
    padded, full = (least_bytes(model, batch, 1, hardware="cpu") for batch in batches)
    assert padded >= full + 2 * 256**2
