"""Options as people type them."""

import argparse
import inspect

import numpy as np
import pytest
import torch

from elixir_planner import ElixirError, Hardware, search
from elixir_planner.cli.options import add_search_options, search_keywords
from elixir_planner.utils.units import parse_bytes, parse_count, parse_seconds
from models import Stack, features

GIB = 2**30


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        (24 * GIB, ["24GiB", "24 gib", "24G", "24Gi", "24576MiB", " '24GiB' ", "24\u00a0GiB", "２４ＧｉＢ", "30 %"]),
        (24 * 10**9, ["24GB", "24 gb", "24e9", "24_000_000_000", "24000000000 bytes", 24e9, np.int64(24 * 10**9)]),
        (GIB // 2, ["0.5GiB", ".5g", "\ufeff512M\r\n"]),
    ],
)
def test_sizes(expected, spellings):
    assert [parse_bytes(text, "size", 80 * GIB) for text in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("1,5GiB", "ambiguous"),
        ("120%", "at most 100%"),
        *((value, "not a memory size") for value in ("", "lots", "-1GiB", "24 Gbit", "nan", "9" * 5000, True, [1])),
        *((value, "not a usable number") for value in (0.8, -1, float("nan"), float("inf"), "1e30", 10**5000)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_bad_sizes(value, cause):
    with pytest.raises(ElixirError, match=f"device_memory=.*{cause}"):
        parse_bytes(value, "device_memory", GIB)


def test_counts_and_times():
    assert [parse_count(value, "n", 1, 8) for value in (4, " 4 ", "４", np.int32(4))] == [4] * 4
    assert [parse_seconds(text, "t") for text in ("90", "90.0 s", "1.5min")] == [90] * 3
    for value in (0, 9, 2.5, "two", True, None, 10**5000):
        with pytest.raises(ElixirError, match="from 1 to 8"):
            parse_count(value, "n", 1, 8)
    for text in ("-1", "nan", "soon"):
        with pytest.raises(ElixirError, match="must be a time"):
            parse_seconds(text, "t")


@pytest.mark.parametrize("name", ["H100", " h100\n", "NVIDIA H100", "h-100"])
def test_profile_names(name):
    assert Hardware.load(name) == Hardware.load("h100")


def test_spellings_give_one_plan():
    def plan(nproc, *values):
        keywords = zip(("precision", "optimizer", "hardware", "solver", "device_memory"), values, strict=True)
        return search(Stack(depth=1), features(), nproc, **dict(keywords))

    plain = plan(2, "bf16", "adamw", "h100", "greedy", 24 * 10**9)
    assert repr(plan("2", "BF16", "AdamW", "H100", "Greedy", "24 gb")) == repr(plain)
    assert plan(2, torch.bfloat16, torch.optim.AdamW, Hardware.load("h100"), "greedy", 24e9) == plain


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"precision": "fp8"}, "unknown precision 'fp8': choose from bf16"),
        ({"optimizer": "adamm"}, "unknown optimizer 'adamm'"),
        ({"hardware": "h1000"}, "unknown hardware 'h1000': choose from .*h100"),
        ({"solver": "best"}, "unknown solver"),
        ({"nproc": 10**6}, "nproc must be a whole number from 1 to 65,536"),
        ({"zero": 4}, "zero must be"),
        ({"host_memory": "all"}, "host_memory"),
    ],
)
def test_a_bad_option_is_refused_before_tracing(keywords, cause):
    with pytest.raises(ElixirError, match=cause):
        search(Stack(depth=1), features(), step_fn=lambda *_: pytest.fail("traced"), **{"hardware": "h100"} | keywords)


def parse(line):
    parser = argparse.ArgumentParser()
    add_search_options(parser)
    return search_keywords(parser.parse_args(["MODEL", *line.split()]))


def test_command_line_options_become_keywords_of_search():
    assert parse("") == {"nproc": 1}
    keywords = parse(
        "--nproc 4 --batch 2 --seq 8 --device-memory 80% --host-memory 1TB --hardware H100 --precision BF16 "
        "--optimizer sgd --accumulation 3 --solver greedy --time-limit 0 --zero 0 --no-recompute"
    )
    inspect.signature(search).bind(None, None, **keywords)
    assert keywords == {
        **{"nproc": 4, "device_memory": "80%", "host_memory": "1TB", "hardware": "H100", "precision": "BF16"},
        **{"optimizer": "sgd", "accumulation": 3, "solver": "greedy", "time_limit": 0, "zero": 0, "recompute": False},
    }


def test_a_bad_count_names_its_option(capsys):
    with pytest.raises(SystemExit):
        parse("--nproc 0")
    assert "--nproc: it must be a whole number from 1" in capsys.readouterr().err
