"""Which files `weights=` takes from the hub, and what a long load prints."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub.utils import filter_repo_objects

from elixir_planner import ElixirError
from elixir_runtime.checkpoint.hf import progress
from elixir_runtime.checkpoint.hf.hub import Folder

COMMIT = "c" * 40
INDEX = {"weight_map": {"a": "part[1].safetensors", "b": "part[2].safetensors"}}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Publishes files in a folder that stands for a repository. Returns the folder that downloads go to."""
    remote, snapshot, revisions = tmp_path / "remote", tmp_path / COMMIT, []
    remote.mkdir()
    snapshot.mkdir()

    def list_repo_files(name, revision):
        return [path.name for path in remote.iterdir()]

    def snapshot_download(name, revision, allow_patterns):
        assert revision == (COMMIT if revisions else None)
        revisions.append(revision)
        for file in filter_repo_objects(list_repo_files(name, revision), allow_patterns=allow_patterns):
            shutil.copy(remote / file, snapshot)
        return str(snapshot)

    def publish(files):
        for name, content in files.items():
            if name.endswith(".safetensors"):
                safetensors.torch.save_file({content: torch.ones(2)}, remote / name)
            else:
                (remote / name).write_text(json.dumps(content))
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    return publish


def test_only_the_files_that_the_index_names_are_downloaded(hub):
    wanted = {"config.json": {}, "generation_config.json": {}, "model.safetensors.index.json": INDEX}
    wanted |= {file: key for key, file in INDEX["weight_map"].items()}
    snapshot = hub(wanted | {"consolidated.safetensors": "all", "pytorch_model.bin": ""})
    folder = Folder("someone/model")
    folder.close()
    assert sorted(folder.metas) == ["a", "b"]
    assert {path.name for path in snapshot.iterdir()} == wanted.keys()


def test_a_single_file_wins_over_an_index(hub):
    hub({"model.safetensors": "single", "model.safetensors.index.json": INDEX})
    folder = Folder("someone/model")
    folder.close()
    assert list(folder.metas) == ["single"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.json": {"quantization_config": {"quant_method": "awq"}}, "model.safetensors": "a"}, "with awq"),
        ({"adapter_config.json": {}, "adapter_model.safetensors": "a"}, "holds a PEFT adapter"),
        ({"config.json": {}, "pytorch_model.bin": ""}, "only pickled weights"),
    ],
)
def test_a_repository_is_refused_before_its_weights_are_downloaded(hub, files, cause):
    snapshot = hub(files)
    with pytest.raises(ElixirError, match=cause):
        Folder("someone/model")
    assert {path.name for path in snapshot.iterdir()} <= {"config.json"}


def test_a_short_load_is_silent_and_a_long_one_logs_whole_lines(capsys, monkeypatch):
    def printed(shown):
        with progress.progress_bar("Loading", 100, shown) as bar:
            bar.update(100)
        return capsys.readouterr().err

    assert printed(shown=True) == ""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    assert printed(shown=False) == ""
    log = printed(shown=True)
    assert "\r" not in log and log.splitlines()[-1].startswith("Loading: 100%")
