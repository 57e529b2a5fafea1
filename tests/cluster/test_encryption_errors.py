"""Options with which `encrypt` cannot work get an error that says what to change."""

import importlib
import re
import sys
from unittest import mock

import pytest

import collective
from collective import AuthError, ConfigError
from tests.commands import invoke
from tests.jobs import each
from tests.meeting import free_address
from tests.processes import OPTIONS, Job
from tests.variant import ENCRYPTED, TOKEN, needs_core, needs_tls

ROLES = {
    "node": lambda **options: collective.connect(num_nodes=2, node_rank=1, **options),
    "joiner": lambda **options: collective.connect(join=True, **options),
    "guest": collective.attach,
}
every_role = pytest.mark.parametrize("role", ROLES)


def enter(role, address, **options):
    with ROLES[role](address=address, **OPTIONS, **options):
        pass


def disagreement(theirs):
    subject = "it" if theirs else "this process"
    return f"disagree: {subject} has encrypt=True, and .* has not. Give both the same encrypt"


@pytest.fixture
def without_tls(monkeypatch):
    monkeypatch.setitem(sys.modules, "collective._tls", None)


@needs_tls
@every_role
@pytest.mark.parametrize("theirs", [True, False])
def test_a_process_that_disagrees_is_told_which_end_encrypts_and_harms_nobody(role, theirs, caplog):
    with Job(num_nodes=2, token=TOKEN, encrypt=theirs) as job:
        first = job.here(node_rank=0)
        with pytest.raises(ConfigError, match=disagreement(theirs)):
            enter(role, job.options["address"], token=TOKEN, encrypt=not theirs)
        clients = [job.here(node_rank=1).client, first.client]
        assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]
    assert re.search("refused a connection: .* has encrypt=True", caplog.text)


@needs_tls
@pytest.mark.parametrize(
    ("theirs", "variables", "complaint"),
    [
        (True, {"TOKEN": TOKEN}, disagreement(True)),
        (True, {}, disagreement(True)),
        (False, {"TOKEN": TOKEN, "ENCRYPT": "1"}, disagreement(False)),
        (True, {"ENCRYPT": "1"}, "encrypt=True needs a token"),
        (True, {"TOKEN": "short", "ENCRYPT": "1"}, "too short"),
        (True, {"TOKEN": TOKEN.upper(), "ENCRYPT": "1"}, "do not share a token"),
    ],
)
def test_status_says_why_it_is_refused(capsys, monkeypatch, theirs, variables, complaint):
    with Job(token=TOKEN, encrypt=theirs) as job:
        job.here().__enter__()
        for name, value in variables.items():
            monkeypatch.setenv(f"COLLECTIVE_{name}", value)
        code, out, err = invoke(capsys, "status", job.options["address"])
    assert code != 0 and out == "" and re.search(complaint, " ".join(err.split())), err


@needs_tls
@every_role
def test_a_wrong_token_is_an_auth_error_that_shows_neither_token(role, caplog):
    with Job(num_nodes=2, **ENCRYPTED) as job:
        job.here(node_rank=0)
        with pytest.raises(AuthError, match="do not share a token") as raised:
            enter(role, job.options["address"], encrypt=True, token=TOKEN + "!")
    assert TOKEN not in str(raised.value) + caplog.text


@needs_tls
@every_role
@pytest.mark.parametrize("insecure", [False, True])
def test_a_token_is_needed_even_on_loopback_and_even_with_insecure(role, insecure):
    with pytest.raises(AuthError, match=r"encrypt=True needs a token.*openssl rand") as raised:
        enter(role, free_address(), encrypt=True, insecure=insecure)
    assert isinstance(raised.value, ConfigError)


@needs_tls
def test_an_orchestrator_that_encrypts_does_not_start_without_a_token(capsys, monkeypatch):
    monkeypatch.setenv("COLLECTIVE_ENCRYPT", "1")
    code, out, err = invoke(capsys, "serve", "--address", "127.0.0.1:0")
    assert code != 0 and out == "" and "encrypt=True needs a token" in err


@every_role
def test_a_short_token_is_refused_and_not_shown(role):
    with pytest.raises(ConfigError, match="too short for encrypt=True, which needs 16") as raised:
        enter(role, free_address(), encrypt=True, token="fifteen letters")
    assert "fifteen" not in str(raised.value)


@every_role
def test_a_build_without_openssl_says_what_to_install(role, without_tls):
    with pytest.raises(ConfigError, match=r"built without OpenSSL.*libssl-dev"):
        enter(role, free_address(), **ENCRYPTED)


def test_a_build_without_openssl_runs_jobs_in_the_clear(without_tls):
    with Job(num_nodes=2, encrypt=False, streams=2) as job:
        clients = [node.client for node in [job.here(node_rank=rank) for rank in (0, 1)]]
        assert each(clients, lambda client: client.all_reduce(1)) == [2, 2]


@pytest.fixture
def without_gpu_checks(monkeypatch):
    """Importing CuPy would take most of the time."""
    doctor = importlib.import_module("collective.cli.doctor")
    monkeypatch.setattr(doctor, "_cupy", lambda: (doctor.ABSENT, "not tried"))
    monkeypatch.setattr(doctor.extension, "count_gpus", mock.Mock(side_effect=ConfigError("none")))


@needs_core
@pytest.mark.usefixtures("without_gpu_checks")
@pytest.mark.parametrize(("wanted", "verdict", "exit_code"), [("", "--", 0), ("1", "FAIL", 1)])
def test_doctor_says_that_openssl_is_missing_and_fails_only_if_it_is_wanted(
    capsys, monkeypatch, without_tls, wanted, verdict, exit_code
):
    monkeypatch.setenv("COLLECTIVE_ENCRYPT", wanted)
    code, out, _ = invoke(capsys, "doctor")
    assert code == exit_code and re.search(rf"{verdict} +encryption .*without OpenSSL", out), out


@needs_tls
@pytest.mark.usefixtures("without_gpu_checks")
def test_doctor_names_the_library_and_tests_it(capsys):
    code, out, _ = invoke(capsys, "doctor")
    assert code == 0 and re.search(r"ok +encryption +TLS 1.3 from .*SSL.*right sums", out), out
