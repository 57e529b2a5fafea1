import dataclasses
import math
import os
import pickle
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collective
from collective.address import Address, is_loopback, parse_address
from collective.config import Config, Options, entry_timeout, resolve
from collective.errors import ConfigError

OPTIONS = [field.name for field in dataclasses.fields(Config)]
WORDS = st.text("cudapnoi:,01 '\"[]\n\0\xb2é\ud800", max_size=8)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("COLLECTIVE_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("devices", " 4 ", 4),
        ("devices", "CUDA", "cuda"),
        ("devices", "cuda:0, CUDA:1", ("cuda:0", "cuda:1")),
        ("devices", "['cuda:0', 'cuda:0']", ("cuda:0", "cuda:0")),
        ("devices", '"cuda:0","cpu"', ("cuda:0", "cpu")),
        ("devices", "cuda:3", ("cuda:3",)),
        ("address", " 'TCP://Host.Example:29400/' ", "host.example:29400"),
        ("address", "[0:0::1]:80", "[::1]:80"),
        ("node_rank", '"0"', 0),
        ("node_rank", "None", None),
        ("serve", "Auto", None),
        ("serve", "No", False),
        ("reproducible", " TRUE\n", True),
        ("token", "Secret\n", "Secret"),
        ("job", " My Job ", "My Job"),
        ("transport", "TCP", "tcp"),
        ("local_strategy", "Tree", "tree:2"),
        ("global_strategy", "tree: 5", "tree:5"),
        ("global_strategy", "Halving-Doubling", "halving_doubling"),
        ("timeout", "inf", math.inf),
        ("peer_timeout", "2.5", 2.5),
        ("ports", " 29401 - 29499 ", "29401-29499"),
        ("ports", "29401:29499", "29401-29499"),
        ("ports", "29401-29401", "29401"),
        ("ports", "Any", None),
        ("advertise", "Gateway.Example", "gateway.example"),
        ("advertise", "[fd00:0::1]", "fd00::1"),
        ("warn_after", "inf", math.inf),
        ("cuda_ipc", "off", False),
        ("encrypt", "on", True),
        ("streams", "Auto", "auto"),
        ("streams", " 8 ", 8),
    ],
)
def test_settings_are_read_as_people_type_them(monkeypatch, name, typed, meant):
    assert getattr(Config(**{name: typed}), name) == meant
    monkeypatch.setenv(f"COLLECTIVE_{name.upper()}", typed)
    assert getattr(resolve(), name) == meant


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("devices", v) for v in (0, -1, True, 1.5, [], "gpu", ["cuda"], [0, 1], "cuda:-1", None)],
        *[("num_nodes", v) for v in (0, "two", 2.0, 10**9)],
        *[("node_rank", v) for v in (-1, 1)],
        *[("timeout", v) for v in (0, -1, math.nan, "soon", None, True)],
        *[("local_strategy", v) for v in ("tree:1", "tree:-2", "tree:", "star", 3)],
        *[("ports", v) for v in (0, True, "9-8", "1-65536", "-5", "1,2", range(1, 9))],
        *[("advertise", v) for v in ("host:29401", "0.0.0.0", "", 7)],
        ("transport", "udp"),
        ("join", "maybe"),
        ("job", ""),
        ("job", "a\x1b[2J"),
        ("address", ("host", 1)),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        Config(**{name: value})


def test_a_bad_variable_is_named_unless_a_keyword_replaces_it(monkeypatch):
    monkeypatch.setenv("COLLECTIVE_TIMEOUT", "soon")
    with pytest.raises(ConfigError, match=r"COLLECTIVE_TIMEOUT .*'soon'"):
        resolve()
    assert resolve(timeout=1).timeout == 1


def test_keywords_beat_a_config_and_that_beats_variables(monkeypatch):
    monkeypatch.setenv("COLLECTIVE_JOB", "variable")
    monkeypatch.setenv("COLLECTIVE_DEVICES", "3")
    monkeypatch.setenv("COLLECTIVE_NUM_NODES", " ")
    assert resolve(job="keyword") == Config(job="keyword", devices=3)
    assert resolve(Config(timeout=5), job="keyword") == Config(job="keyword", timeout=5, devices=3)
    assert resolve(Config(devices=1)).devices == 1
    assert resolve(environ=False) == Config()


def test_variables_fill_the_fields_that_were_not_passed_to_a_config(monkeypatch):
    monkeypatch.setenv("COLLECTIVE_DEVICES", "3")
    unset, default = Config(timeout=5), Config(timeout=5, devices=1)
    assert unset == default
    for config, environ, count in (unset, True, 3), (default, True, 1), (unset, False, 1):
        with collective.connect(config, environ=environ) as coordinator:
            assert len(coordinator.clients) == count


def test_the_typed_options_are_the_fields_of_a_config():
    hints = typing.get_type_hints
    assert list(hints(Options).items()) == list(hints(Config).items())
    assert not Options.__required_keys__


@pytest.mark.parametrize("make", [Config, resolve])
def test_an_unknown_option_suggests_the_near_one(make):
    with pytest.raises(ConfigError, match="Did you mean 'num_nodes'"):
        make(num_node=2)


@pytest.mark.parametrize("options", [{"num_nodes": 2}, {"join": True}])
def test_other_nodes_need_an_address(options):
    with pytest.raises(ConfigError, match="COLLECTIVE_ADDRESS"):
        resolve(**options)


def test_the_token_is_never_shown():
    assert "hush" not in repr(Config(token="hush"))
    with pytest.raises(ConfigError) as caught:
        Config(token=["hush"])
    assert "hush" not in str(caught.value)


def test_a_joiner_has_a_deadline_only_if_one_was_chosen():
    joiner = resolve(pickle.loads(pickle.dumps(Config(join=True))), address="localhost:1")
    assert entry_timeout(joiner) == math.inf
    assert entry_timeout(Config(join=True, connect_timeout=300)) == 300
    assert entry_timeout(Config()) == 300


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(OPTIONS), WORDS | st.integers() | st.floats() | st.lists(WORDS, max_size=3))
def test_any_value_is_refused_or_reaches_a_form_that_stays(name, value):
    try:
        config = Config(**{name: value})
    except ConfigError:
        return
    assert dataclasses.replace(config) == config


@pytest.mark.parametrize(
    "text",
    [
        *["", "host", "host:", ":80", "host:http", "host:65536", "host:-1", "host:\uff18"],
        *["::1:80", "[::1]", "[host]:80", "[::1:80", "udp://host:80", "a b:80", "10.1:80"],
    ],
)
def test_a_bad_address_says_how_to_write_one(text):
    with pytest.raises(ConfigError, match="host:port"):
        parse_address(text)


def test_only_what_is_loopback_everywhere_counts_as_loopback():
    assert all(map(is_loopback, ["localhost", "127.0.1.1", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "localhost.example", "127.example"]))


PIECES = ["tcp://", "[", "]", ":", "::", "%", ".", "1", "80", "ffff", "Host", " ", "/", "\0", "é"]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text() | st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(["", ":80"]))
def test_any_text_is_refused_or_is_an_address_that_reads_back(text, port):
    try:
        address = parse_address(text + port)
    except ConfigError:
        return
    assert parse_address(str(address)) == address
    assert str(address).isprintable()


def test_an_ipv6_zone_is_kept():
    assert parse_address("[fe80::1%eth0]:7") == Address("fe80::1%eth0", 7)
