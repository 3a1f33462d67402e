from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import errors

from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import read_gguf
from bitlane.files.hub import DEFAULT_MODEL, resolve_model

SHARDS = [f"BF16/m-BF16-0000{number}-of-00002.gguf" for number in (1, 2)]
SINGLES = [
    "m-Q4_K_M.gguf",
    "m-Q4_K_S.gguf",
    "m.f16.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-Q8_0.gguf",
    "big-Q8_0.gguf",
]
COMPANIONS = ["README.md", "mmproj-F16.gguf", "imatrix.gguf"]
COMPANIONS += ["dflash-m-F16.gguf", "eagle3-m-F16.gguf", "m-DSpark-F16.gguf", "mtp-m-F16.gguf", "MTP/m-F16.gguf"]


class FakeHub:
    """Serves one repository, and downloads into a cache laid out as huggingface_hub lays it out."""

    def __init__(self, cache):
        self.cache = cache
        self.files = dict.fromkeys(SHARDS + SINGLES + COMPANIONS, b"")
        self.downloaded, self.revision = [], "0" * 40
        self.listing_fault = self.download_fault = None

    def model_info(self, id, timeout):
        if self.listing_fault:
            raise self.listing_fault
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in self.files])

    def hf_hub_download(self, id, name):
        if self.download_fault:
            raise self.download_fault
        self.downloaded.append(name)
        root = self.cache / f"models--{id.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text(self.revision)
        path = root / "snapshots" / self.revision / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.files[name])
        return str(path)

    def serve(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def disconnect(self):
        self.listing_fault = self.download_fault = ConnectionError("no route\nto host")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "scan_cache_dir", partial(huggingface_hub.scan_cache_dir, hub.cache))
    monkeypatch.setenv("BITLANE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return hub


def refusal(name):
    with pytest.raises(BitlaneError) as caught:
        resolve_model(name)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("", ["m-Q4_K_M.gguf"]),
        ("q4_k_xl", ["m-UD-Q4_K_XL.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("BF16", SHARDS),
        ("big-Q8_0.gguf", ["big-Q8_0.gguf"]),
    ],
)
def test_picks_one_model(hub, quant, files):
    assert resolve_model(f"owner/repo:{quant}").match(files[0])
    assert hub.downloaded == files


def test_the_only_model_needs_no_quant(hub):
    hub.files = dict.fromkeys(SHARDS + COMPANIONS, b"")
    assert resolve_model("owner/repo").match(SHARDS[0])


@pytest.mark.parametrize("other", ["m-mtp-{}", "m-it-assistant-{}", "m-LoRA-{}", "m-imatrix"])
@pytest.mark.parametrize(("quant", "of_other"), [(":Q8_0", "Q8_0"), ("", "Q4_K_M")])
def test_what_may_be_a_companion_is_chosen_last(hub, other, quant, of_other):
    other = other.format(of_other) + ".gguf"
    hub.files = dict.fromkeys([other, "m-Q8_0.gguf"], b"")
    assert resolve_model(f"owner/repo{quant}").name == "m-Q8_0.gguf"
    assert resolve_model("owner/repo", drafter=True).name == other
    del hub.files["m-Q8_0.gguf"]
    assert resolve_model("owner/repo").name == other


def test_lists_the_choices(hub):
    everything = ", ".join(sorted([SHARDS[0], *SINGLES]))
    assert refusal("owner/repo:Q4_K").endswith(f"one of: {everything}")
    assert refusal("owner/repo:Q8_0").endswith("one of: big-Q8_0.gguf, m-Q8_0.gguf")
    del hub.files["m-Q4_K_M.gguf"]
    assert "has 6 models" in refusal("owner/repo")
    assert not hub.downloaded


def test_works_offline_from_the_cache(hub):
    online = resolve_model("owner/repo:BF16")
    hub.disconnect()
    assert resolve_model("owner/repo:BF16") == online
    assert "connect to the hub" in refusal("owner/repo:Q4_K_M")
    assert "cannot be reached (no route)" in refusal("owner/other")
    online.with_name(Path(SHARDS[1]).name).unlink()
    assert f"lacks {SHARDS[1]}" in refusal("owner/repo:BF16")


def test_faults_of_the_hub(hub):
    hub.download_fault = errors.GatedRepoError("401", response=Mock(headers={}))
    assert "is gated" in refusal("owner/repo:F16")
    hub.disconnect()
    assert "cannot be reached" in refusal("owner/repo:F16")
    hub.listing_fault = None
    assert "cannot download m.f16.gguf" in refusal("owner/repo:F16")
    hub.listing_fault = errors.RepositoryNotFoundError("404", response=Mock(headers={}))
    assert "neither a file nor a repository" in refusal("owner/repo")


def test_local_paths_never_reach_the_hub(hub, tmp_path):
    hub.disconnect()
    (tmp_path / "owner").mkdir()
    (tmp_path / "owner" / "repo").touch()
    for name in ("owner/repo", "models/absent.gguf", "./a/b", "a/b/c", "absent", Path("a/b")):
        assert resolve_model(name) == Path(name)
    assert resolve_model("~/m") == Path.home() / "m"


def test_the_default_model_is_converted_once(hub, checkpoint, tmp_path):
    hub.serve(checkpoint.save(shards=2))
    path = resolve_model(None)
    assert path.is_relative_to(tmp_path / "cache")
    assert read_gguf(path).stored["blk.0.attn_q.weight"].type == "Q8_0"
    written = path.stat().st_mtime_ns
    hub.disconnect()
    assert resolve_model(DEFAULT_MODEL).stat().st_mtime_ns == written
    assert read_gguf(resolve_model(f"{DEFAULT_MODEL}:q4_0")).stored["blk.0.attn_q.weight"].type == "Q4_0"
    assert "F16, Q8_0, Q4_0" in refusal(f"{DEFAULT_MODEL}:Q4_K_M")


def test_a_new_revision_is_converted_again(hub, checkpoint):
    hub.serve(checkpoint.save())
    old = resolve_model("owner/repo")
    checkpoint.config["max_position_embeddings"], hub.revision = 77, "1" * 40
    hub.serve(checkpoint.save())
    new = resolve_model("owner/repo")
    assert read_gguf(new).metadata["llama.context_length"] == 77 and not old.exists()
    hub.disconnect()
    assert resolve_model("owner/repo") == new


def test_a_conversion_outlives_its_source(hub, tmp_path, caplog):
    earlier = tmp_path / "cache" / "models" / "owner--repo-Q8_0.gguf"
    earlier.parent.mkdir(parents=True)
    earlier.touch()
    hub.disconnect()
    assert resolve_model("owner/repo") == earlier and "may be out of date" in caplog.text


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, checkpoint):
    checkpoint.config["model_type"] = "qwen3_5"
    hub.serve(checkpoint.save())
    assert "'qwen3_5'" in refusal("owner/repo")
    assert set(hub.downloaded) == {"config.json"}
