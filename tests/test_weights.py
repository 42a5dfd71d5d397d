"""Weights files, and their download from a loopback server."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from petgan.cli.main import app
from petgan.core.errors import PetganError
from petgan.io import downloads
from petgan.networks import sources
from petgan.networks.presets import build_generator, network_config
from petgan.networks.weights import load_weights, read_tensors, save_weights, write_tensors

SMALL = {
    "compact": {"widths": [16, 16, 16], "unets": 1, "style_width": 4},
    "paper": {"width": 1, "unets": 1},
    "deeppet": {"width": 1},
}


def petgan(*arguments):
    return CliRunner().invoke(app, ["weights", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PETGAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def file(tmp_path):
    save_weights(tmp_path / "w.safetensors", build_generator(network_config("compact", SMALL["compact"])), {"step": 7})
    return tmp_path / "w.safetensors"


@pytest.fixture
def server(file):
    """Serves `file` at any path. `fault` makes it fail; `requests` counts."""
    body = file.read_bytes()
    state = SimpleNamespace(fault=None, requests=0, sha256=hashlib.sha256(body).hexdigest())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            if state.fault == "missing":
                return self.send_error(404)
            self.send_response(200)
            if state.fault != "cut, of unstated length":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if state.fault else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        state.url = f"http://127.0.0.1:{http.server_port}/site.safetensors"
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield state
        http.shutdown()


@pytest.mark.parametrize("preset", SMALL)
@pytest.mark.parametrize("half", [False, True])
def test_a_file_rebuilds_its_network(tmp_path, preset, half):
    generator = build_generator(network_config(preset, SMALL[preset]))
    save_weights(tmp_path / "w", generator, half=half)
    model = load_weights(tmp_path / "w")
    assert (model.preset, model.config) == (preset, generator.config)
    for key, tensor in generator.state_dict().items():
        torch.testing.assert_close(model.generator.state_dict()[key], tensor.float(), rtol=1e-3 * half, atol=1e-7)


def test_a_download_is_checked_shows_progress_and_is_cached(server):
    fractions = []
    model = load_weights(server.url, server.sha256.upper(), progress=fractions.append)
    assert (model.name, model.sha256, model.training) == ("site.safetensors", server.sha256, {"step": 7})
    assert fractions == sorted(fractions)
    assert fractions[0] < fractions[-1] == 1
    assert load_weights(server.url, server.sha256).sha256 == server.sha256
    assert server.requests == 1


def test_a_damaged_download_in_the_cache_is_fetched_again(server):
    sources.locate(server.url, server.sha256).path.write_bytes(b"rot")
    assert load_weights(server.url, server.sha256).training == {"step": 7}
    assert server.requests == 2


def test_a_wrong_hash_keeps_nothing(server, cache):
    with pytest.raises(PetganError, match=f"SHA-256 is {server.sha256}, not 0{{64}}"):
        load_weights(server.url, 64 * "0")
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "download failed"), ("cut, of unstated length", "SHA-256 is"), ("missing", "404")]
)
def test_a_broken_transfer_keeps_nothing_and_can_be_repeated(server, cache, fault, cause):
    server.fault = fault
    result = petgan("fetch", server.url + "?token=secret", "--sha256", server.sha256)
    assert result.exit_code == 1
    assert cause in result.output
    assert "secret" not in result.output
    assert not list(cache.iterdir())
    server.fault = None
    assert petgan("fetch", server.url, "--sha256", server.sha256).exit_code == 0


@pytest.mark.parametrize("sha256", [None, "abc123"])
def test_nothing_is_fetched_without_a_whole_hash(server, sha256):
    with pytest.raises(PetganError, match=r"`sha256`|64 hexadecimal"):
        load_weights(server.url, sha256)
    assert server.requests == 0


def test_a_download_past_the_limit_is_stopped(server, cache, monkeypatch):
    monkeypatch.setattr(downloads, "MOST_BYTES", 1000)
    with pytest.raises(PetganError, match="at most"):
        load_weights(server.url, server.sha256)
    assert not list(cache.iterdir())


@pytest.mark.parametrize("prefix", ["doi:", "", "https://doi.org/"])
def test_a_doi_is_resolved_by_pooch(server, monkeypatch, prefix):
    asked = []

    def archive(doi, **_):
        return SimpleNamespace(download_url=lambda name: asked.append((doi, name)) or server.url)

    monkeypatch.setattr("pooch.downloaders.doi_to_repository", archive)
    assert load_weights(f"{prefix}10.5555/example/site.safetensors", server.sha256).sha256 == server.sha256
    assert asked == [("10.5555/example", "site.safetensors")]


def test_fetch_list_verify_and_describe(server, file):
    assert petgan("fetch", server.url, "--sha256", server.sha256, "--name", "Site").exit_code == 0
    assert [line.split()[:2] for line in petgan("list").output.splitlines()[:3]] == [
        ["compact", "default"],
        ["compact-1", "shipped"],
        ["site", "downloaded"],
    ]
    assert server.sha256 in petgan("verify", "site").output
    assert petgan("verify", file, "--sha256", 64 * "0").exit_code == 1
    facts = json.loads(petgan("describe", "site", "--json").output)
    assert (facts["network"]["widths"], facts["training"]) == ([16, 16, 16], {"step": 7})
    assert server.requests == 1
    assert "not a shipped name" in petgan("fetch", server.url, "--sha256", server.sha256, "--name", "compact").output


def test_a_name_never_takes_the_place_of_a_users_file(server, cache):
    cache.mkdir()
    (cache / "site.json").write_text("mine")
    assert (
        "in the way" in petgan("fetch", server.url, "--sha256", server.sha256, "--name", "site", "--overwrite").output
    )
    assert (cache / "site.json").read_text() == "mine"
    assert "(no name)" in petgan("list").output


def test_the_shipped_weights_are_sound_and_need_no_cache(cache):
    assert load_weights().preset == "compact"
    assert not cache.exists()


def test_any_flipped_bit_in_the_tensors_and_any_cut_is_refused(file):
    rng, body = np.random.default_rng(0), file.read_bytes()
    start = 8 + int.from_bytes(body[:8], "little")
    for place in rng.integers(start, len(body), 10):
        file.write_bytes(body[:place] + bytes([body[place] ^ 1]) + body[place + 1 :])
        with pytest.raises(PetganError, match="damaged"):
            load_weights(file)
    for length in (0, 5, start - 1, *rng.integers(len(body), size=5)):
        file.write_bytes(body[:length])
        with pytest.raises(PetganError, match="damaged"):
            load_weights(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "format 2"),
        ({"input_version": 2}, "trained on version 2 of the network's input.*train again"),
        ({"network": {"unets": 10**9}}, "network.unets"),
        ({"preset": "other"}, "preset must be"),
        ({"network": {"widths": [4096, 4096, 4096], "unets": 32}}, "does not fit"),
        ({"network": SMALL["compact"] | {"style_width": 8}}, "does not fit"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(file, change, cause):
    header, tensors = read_tensors(file, "petgan weights", 1)
    write_tensors(file.with_name("changed"), "petgan weights", 1, header | change, tensors)
    with pytest.raises(PetganError, match=cause):
        load_weights(file.with_name("changed"))


def test_other_programs_files_are_refused(tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "pickled.pt")
    save_file({"weight": torch.ones(3)}, tmp_path / "other.safetensors")
    for name, cause in (
        ("pickled.pt", "not a safetensors"),
        ("other.safetensors", "another program"),
        ("x", "no such"),
    ):
        with pytest.raises(PetganError, match=cause):
            load_weights(tmp_path / name)
