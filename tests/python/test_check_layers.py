"""tools/check_layers.py, which `make lint` runs, on small source trees."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools/check_layers.py"


def function(name, calls):
    return f"void {name}(void)\n{{\n    {calls}();\n}}\n"


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, SCRIPT], cwd=root, capture_output=True, text=True)


def test_dependencies_in_one_direction_pass(tmp_path):
    files = {
        "src/os/a.h": "",
        "src/os/a.c": '#include "os/a.h"\n' + function("a", "/* not b() */ a"),
        "src/net/b.c": '#include "os/a.h"\n' + function("b", "a"),
        "src/os/c.c": "INLINE static " + function("same", "same"),
        "src/os/d.c": "INLINE static " + function("same", "same"),
    }
    result = check(tmp_path, files)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"src/os/a.h": '#include "net/b.h"\n', "src/net/b.h": ""}, "higher layer"),
        ({"src/os/a.c": function("a", "b"), "src/net/b.c": function("b", "puts")}, "higher layer"),
        ({"src/os/a.h": '#include "b.h"\n', "src/os/b.h": '#include "os/a.h"\n'}, "of modules"),
        ({"src/os/a.c": function("a", "b"), "src/os/b.c": function("b", "a")}, "of modules"),
        (
            {
                "src/net/x/a.h": '#include "net/y/b.h"\n',
                "src/net/y/b.h": "",
                "src/net/y/c.h": '#include "net/x/a.h"\n',
            },
            "cycle of folders",
        ),
        ({"src/new/a.c": '#include "a.h"\n', "src/new/a.h": ""}, "in no layer"),
        ({}, "no C sources"),
    ],
    ids=["include up", "call up", "include cycle", "call cycle", "folders", "new folder", "empty"],
)
def test_a_violation_fails(tmp_path, files, message):
    result = check(tmp_path, files)
    assert result.returncode == 1
    assert message in result.stderr
