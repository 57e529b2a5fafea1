"""The distributions install and work outside the checkout. `make test-packaging` runs this."""

import configparser
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parents[1]
ENV = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYTHON", "COLLECTIVE_", "_COLLECTIVE_"))
}
SCRIPT = """
import sys, numpy as np, collective

assert collective.__file__.startswith(sys.prefix), collective.__file__
with collective.connect() as coordinator:
    client = coordinator.client
    x = np.arange(100_000, dtype=np.float32)
    total = client.all_reduce(x * (client.rank + 1)).wait()
    print(client.num_nodes, np.array_equal(total, 3 * x))
"""
TORCHS_ENTRY_POINTS = {
    "torch.backends": "_collective_torch:autoload",
    "torch.distributed.backends": "collective.torch.registration:register",
}
WITHOUT_TORCH = f"""
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec

assert find_spec("torch") is None
assert find_spec("_collective_torch").origin.startswith(sys.prefix)
for group, value in {TORCHS_ENTRY_POINTS}.items():
    assert entry_points(group=group)["collective"].value == value
"""


def call(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=ENV | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it stands, less what git ignores, in a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
        call("git", *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def git_url(repository):
    return f"git+file://{repository}"


@pytest.fixture(scope="module")
def sdist(repository):
    call(sys.executable, "-m", "build", "--sdist", cwd=repository)
    return next(repository.glob("dist/*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=sdist.parent)
    return next(sdist.parent.glob("*.whl"))


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for python in [
        shutil.which(f"python{version}"),
        *pyenv.glob(f"versions/{version}.*/bin/python"),
    ]:
        trial = [python, "-c", "import ensurepip"]
        if python and subprocess.run(trial, capture_output=True).returncode == 0:
            return python
    pytest.skip(f"no Python {version} with venv is on the PATH or in pyenv")


@pytest.fixture(scope="module", params=["3.11", "3.12", "3.13"])
def venv(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("venv")
    call(find_python(request.param), "-m", "venv", directory, cwd=directory)
    yield directory
    shutil.rmtree(directory)


def install_and_run(venv, source, directory, **variables):
    """Returns what `doctor` says."""
    pip, command = venv / "bin/pip", venv / "bin/collective"
    call(pip, "uninstall", "--yes", "collective-runtime", cwd=directory)
    call(pip, "install", "--no-compile", source, cwd=directory, **variables)
    call(venv / "bin/python", "-c", WITHOUT_TORCH, cwd=directory)
    (directory / "script.py").write_text(SCRIPT)
    lines = call(command, "run", "--nodes", "2", "script.py", cwd=directory).splitlines()
    assert sorted(lines) == ["[node 0] 2 True", "[node 1] 2 True"]
    return call(command, "doctor", cwd=directory)


def test_the_wheel_has_the_core_the_types_and_the_cuda_source(wheel):
    assert "-cp311-abi3-linux" in wheel.name
    names = set(zipfile.ZipFile(wheel).namelist())
    wanted = [*ROOT.glob("collective/**/*.py"), *ROOT.glob("collective/**/*.cu")]
    assert {str(path.relative_to(ROOT)) for path in wanted} <= names
    assert {f"collective/{name}" for name in ("py.typed", "_core.pyi", "_core.abi3.so")} <= names
    assert {"collective/_tls.pyi", "collective/_tls.abi3.so"} <= names
    assert "collective/devices/cuda/reduce.cu" in names
    assert {name for name in names if not name.startswith("collective")} == {"_collective_torch.py"}


def files_in(archive):
    """Return the contents of a wheel or an sdist, by the files' last names."""
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as files:
            return {Path(name).name: files.read(name) for name in files.namelist()}
    with tarfile.open(archive) as files:
        return {Path(f.name).name: files.extractfile(f).read() for f in files if f.isfile()}


@pytest.mark.parametrize("source", ["wheel", "sdist"])
def test_it_has_torchs_hook_and_both_entry_points(source, request):
    files = files_in(request.getfixturevalue(source))
    assert files["_collective_torch.py"] == (ROOT / "_collective_torch.py").read_bytes()
    groups = configparser.ConfigParser()
    groups.read_string(files["entry_points.txt"].decode())
    for group, value in TORCHS_ENTRY_POINTS.items():
        assert dict(groups[group]) == {"collective": value}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_it_installs_with_its_core(venv, source, request, tmp_path):
    report = install_and_run(venv, request.getfixturevalue(source), tmp_path)
    assert re.search(r"ok +compiled core +in use", report)
    assert re.search(r"ok +self-test, shm", report)
    assert re.search(r"ok +encryption +TLS 1.3", report)


@pytest.mark.parametrize("venv", ["3.11"], indirect=True)
def test_without_openssls_headers_it_installs_with_its_core_and_says_so(venv, sdist, tmp_path):
    (tmp_path / "openssl").mkdir()
    (tmp_path / "openssl/ssl.h").write_text("#error OpenSSL is missing\n")
    # Without its cache, pip cannot reuse a wheel that it has built with the headers.
    variables = {"CFLAGS": f"-I{tmp_path}", "PIP_NO_CACHE_DIR": "1"}
    report = install_and_run(venv, sdist, tmp_path, **variables)
    assert re.search(r"ok +compiled core +in use", report)
    assert re.search(r"-- +encryption .*built without OpenSSL", report)


def test_without_a_compiler_it_runs_on_the_python_executor_and_says_so(venv, sdist, tmp_path):
    report = install_and_run(venv, sdist, tmp_path, CC=str(tmp_path / "no-compiler"))
    assert re.search(r"slow +compiled core +none, so the slower Python executor runs", report)
    assert re.search(r"ok +self-test, tcp", report)
