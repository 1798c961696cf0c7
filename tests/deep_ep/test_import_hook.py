"""The drop-in beside other builds of DeepEP, installed and removed by pip."""

import itertools
import os
import pathlib
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest
import torch

import tokenyard

ROOT = pathlib.Path(__file__).parents[2]
OURS, THEIRS = "tokenyard-deep-ep", "sgl-deep-ep"

THEIR_FILES = {
    "deep_ep/__init__.py": "__version__ = 'theirs'",
    "deep_ep/_C/__init__.py": "",
    "deep_ep/only_theirs.py": "",
    "deep_ep_cpp.py": "",
}
# The first release had its modules where every build has them.
FIRST_FILES = {"deep_ep/__init__.py": "", "deep_ep/_C.py": "", "deep_ep_cpp/__init__.py": ""}

FIND = """
import importlib.util
for name in ("deep_ep", "deep_ep_cpp"):
    spec = importlib.util.find_spec(name)
    print(spec and spec.origin and ("ours" if "/tokenyard_deep_ep/" in spec.origin else "theirs"))
"""

USE = """
import importlib.util, logging, pickle, torch, torch.distributed as dist
logging.basicConfig(level=logging.INFO)
import deep_ep, deep_ep._C, deep_ep_cpp, hybrid_ep_cpp

assert deep_ep.__version__.endswith("+tokenyard")
assert deep_ep.Config is deep_ep._C.Config is deep_ep_cpp.Config
assert pickle.loads(pickle.dumps(deep_ep.Config)) is deep_ep.Config
assert importlib.util.find_spec("deep_ep.only_theirs") is None
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
buffer, x = deep_ep.ElasticBuffer(dist.group.WORLD, 2 << 20), torch.randn(3, 64).bfloat16()
rows, _, _, handle, _ = buffer.dispatch(
    x, torch.zeros(3, 1).long(), num_experts=1, num_max_tokens_per_rank=3
)
assert torch.equal(buffer.combine(rows, handle)[0], x)
"""


def make_wheel(folder, name, files):
    stem = f"{name.replace('-', '_')}-{tokenyard.__version__}"
    files = files | {
        f"{stem}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {tokenyard.__version__}\n"
        ),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        f"{stem}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            record = "".join(f"{other},,\n" for other in files)
            wheel.writestr(file, record if file.endswith("RECORD") else text)
    return path


class Environment:
    """It borrows this one's pip, build tools, PyTorch and Tokenyard."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        (self.packages,) = folder.glob("lib/python*/site-packages")
        (folder / "borrowed").mkdir()
        (folder / "borrowed/tokenyard").symlink_to(pathlib.Path(tokenyard.__file__).parent)
        borrowed = folder / "borrowed", pathlib.Path(torch.__file__).parents[1]
        (self.packages / "borrowed.pth").write_text("".join(f"{path}\n" for path in borrowed))
        self.sources = {OURS: ROOT / "deep_ep", THEIRS: make_wheel(folder, THEIRS, THEIR_FILES)}

    def run(self, *command, check=True, **variables):
        unwanted = ("PYTHONPATH", "TOKENYARD_DEEP_EP")
        inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
        variables = inherited | {"GLOO_SOCKET_IFNAME": "lo"} | variables
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def install(self, *what):
        options = "--no-deps", "--no-build-isolation", "--no-index"
        self.run(self.python, "-m", "pip", "install", *options, *what)

    def remove(self, name):
        self.run(self.python, "-m", "pip", "uninstall", "--yes", name)

    def finds(self, **variables):
        (whose,) = set(self.run(self.python, "-c", FIND, **variables).stdout.split())
        return whose

    def files(self):
        return {str(path.relative_to(self.packages)) for path in self.packages.rglob("*")}


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture
def doctor(environment, request):
    """Where pip puts the command. Another Python is first on PATH."""
    command = environment.folder / "bin/tokenyard"
    shutil.copy(request.config.getoption("--build") / "tokenyard", command)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
    return lambda **variables: environment.run(command, "doctor", PATH=path, **variables).stdout


def test_the_variable_chooses_and_one_line_says_which(environment):
    for name in (OURS, THEIRS):
        environment.install(environment.sources[name])
    ours, theirs = (
        environment.packages / path for path in ("tokenyard_deep_ep/deep_ep", "deep_ep")
    )
    assert environment.run(environment.python, "-c", FIND).stderr == (
        f"deep_ep is Tokenyard's, in {ours}; TOKENYARD_DEEP_EP=0 gives another build, in {theirs}\n"
    )
    late = (
        "import os; os.environ['TOKENYARD_DEEP_EP'] = '0'; import deep_ep.only_theirs, deep_ep_cpp"
    )
    assert environment.run(environment.python, "-c", late).stderr == (
        f"deep_ep is another build, in {theirs}, since TOKENYARD_DEEP_EP=0\n"
    )
    refused = environment.run(environment.python, "-c", FIND, check=False, TOKENYARD_DEEP_EP="off")
    assert "ValueError: TOKENYARD_DEEP_EP is 'off', but must be 0 or 1" in refused.stderr


@pytest.mark.slow
@pytest.mark.parametrize("removed", [(OURS, THEIRS), (THEIRS, OURS)], ids=" ".join)
@pytest.mark.parametrize("added", [(OURS, THEIRS), (THEIRS, OURS)], ids=" ".join)
def test_any_order_of_installing_and_removing(environment, added, removed):
    present, before = set(), environment.files()
    for name in itertools.chain(added, removed):
        if name in present:
            environment.remove(name)
        else:
            environment.install(environment.sources[name])
        present ^= {name}
        without = "theirs" if THEIRS in present else "None"
        assert environment.finds() == ("ours" if OURS in present else without)
        assert environment.finds(TOKENYARD_DEEP_EP="0") == without
        if OURS in present:
            log = environment.run(environment.python, "-c", USE).stderr
            level = "WARNING" if THEIRS in present else "INFO"
            assert log.count("deep_ep is ") == log.count(f"{level}:tokenyard:deep_ep is Tok") == 1
    assert environment.files() == before


@pytest.mark.slow
def test_an_upgrade_leaves_nothing_of_the_first_release(environment):
    environment.install(make_wheel(environment.folder, OURS, FIRST_FILES))
    environment.install(environment.sources[OURS])
    assert not [name for name in environment.files() if name.startswith("deep_ep")]
    environment.run(environment.python, "-c", USE)


@pytest.mark.slow
def test_an_upgrade_where_the_first_release_had_overwritten_another_build(environment, doctor):
    environment.install(environment.sources[THEIRS])
    environment.install(make_wheel(environment.folder, OURS, FIRST_FILES))
    environment.install(environment.sources[OURS])
    environment.run(environment.python, "-c", USE)
    assert "pip install --force-reinstall --no-deps" in doctor()
    environment.install("--force-reinstall", environment.sources[THEIRS])
    assert "--force-reinstall" not in doctor()
    assert (environment.finds(), environment.finds(TOKENYARD_DEEP_EP="0")) == ("ours", "theirs")


@pytest.mark.slow
def test_an_editable_install_also_comes_first(environment):
    environment.install(environment.sources[THEIRS], "--editable", environment.sources[OURS])
    environment.run(environment.python, "-c", USE)
    assert environment.finds(TOKENYARD_DEEP_EP="0") == "theirs"


@pytest.mark.slow
def test_the_doctor_says_which_is_in_use(environment, doctor):
    assert "the import hook is not installed" in doctor()

    target = environment.folder / "target"
    environment.install("--target", target, environment.sources[OURS])
    assert f"put {target}/tokenyard_deep_ep on PYTHONPATH" in doctor(PYTHONPATH=str(target))
    advised = f"{target}:{target}/tokenyard_deep_ep"
    assert f"Tokenyard's, in {target}" in doctor(PYTHONPATH=advised)
    assert environment.finds(PYTHONPATH=advised) == "ours"

    environment.install(environment.sources[OURS])
    assert f"Tokenyard's, in {environment.packages}" in doctor()
    assert "missing, since TOKENYARD_DEEP_EP=0" in doctor(TOKENYARD_DEEP_EP="0")
    assert "is 'no', but must be 0 or 1" in doctor(TOKENYARD_DEEP_EP="no")
    environment.install(environment.sources[THEIRS])
    assert f"deep_ep        another build, in {environment.packages}" in doctor(
        TOKENYARD_DEEP_EP="0"
    )
