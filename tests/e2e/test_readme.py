"""The README's answers to whether an 8B model fits."""

import re
from pathlib import Path

import pytest

from elixir_planner import Plan
from elixir_planner.cli.commands import main

ROOT = Path(__file__).parents[2]
ROW = r"^\| (LoRA|Full) \| (\d+) GB \| .*`(\w+)`\) \| (Yes|\*\*No\*\*) \|"
CARDS = {"24": "rtx4090", "80": "h100"}


@pytest.mark.thorough
def test_the_table_of_what_fits_is_the_planners_answer(tmp_path, capsys):
    rows = re.findall(ROW, (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(rows) == 4
    for number, (training, card, host_memory, fits) in enumerate(rows):
        model, path = f"{ROOT / 'examples' / 'llama_8b.py'}:{training.lower()}", tmp_path / f"{number}.json"
        options = f"--precision bf16 --hardware {CARDS[card]} --host-memory {host_memory} --solver greedy"
        status = main(["search", model, *options.split(), "-o", str(path)])
        if fits == "Yes":
            assert status == 0 and "Plan for 8.0" in str(Plan.load(path))
        else:
            assert status == 1 and "no plan fits" in capsys.readouterr().err
