"""What nvcc has made of the kernels in the wheel, for GPUs that this machine need not have."""

import importlib.metadata
import re
import shutil
import struct
import subprocess
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]

FATBIN_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # magic, version, bytes of this header


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.check_output(command, cwd=cwd, text=True)


def cuda_tool(name: str) -> Path:
    """From the test environment, since a toolkit may lack it."""
    files = importlib.metadata.files(f"nvidia-cuda-{name}") or []
    return next(Path(file.locate()) for file in files if file.name == name)


@pytest.fixture(scope="module")
def all_images(wheel: Path, tmp_path_factory: pytest.TempPathFactory) -> list[Path]:
    """A folder for each fatbin of the extension and the command, with its cubins and its PTX."""
    fatbins = set()
    with zipfile.ZipFile(wheel) as archive:
        for content in map(archive.read, archive.namelist()):
            for found in re.finditer(re.escape(FATBIN_START), content):
                (size,) = struct.unpack_from("<Q", content, found.end())
                fatbins.add(content[found.start() : found.end() + 8 + size])
    assert fatbins

    folders = []
    for fatbin in fatbins:
        folder = tmp_path_factory.mktemp("image")
        (folder / "fatbin").write_bytes(fatbin)
        output_of(cuda_tool("cuobjdump"), "-xelf", "all", "-xptx", "all", "fatbin", cwd=folder)
        folders.append(folder)
    return folders


@pytest.fixture(scope="module")
def images(all_images: list[Path]) -> list[Path]:
    """Without that of the experts' kernels, which is for Hopper alone."""
    return [image for image in all_images if not any(image.glob("*.sm_90a.cubin"))]


def test_the_experts_kernels_keep_their_sums_in_registers(all_images: list[Path]) -> None:
    (cubin,) = (file for image in all_images for file in image.glob("*.sm_90a.cubin"))
    code = output_of(cuda_tool("nvdisasm"), "--print-code", "--no-dataflow", cubin)
    assert not re.findall(r"\b(?:LDL|STL)\b", code)
    # Only the last wgmma of a stage's four is waited for, unless ptxas has serialised them.
    products = re.findall(r"\b[HQ]GMMA\b.*", code)
    assert len(products) == 4 * sum("gsb0" in line for line in products) > 0


def test_every_gpu_has_code(images: list[Path]) -> None:
    known = output_of("nvcc", "--list-gpu-code").split()
    wanted = {f"sm_{n}.cubin" for n in (80, 89, 90, 100, 120) if f"sm_{n}" in known}
    wanted.add("sm_100.ptx" if "sm_100" in known else "sm_90.ptx")
    for image in images:
        assert {"".join(file.suffixes[-2:])[1:] for file in image.glob("*.sm_*")} == wanted


def test_no_kernel_calls_the_driver(images: list[Path]) -> None:
    """As a bulk copy to `.shared::cluster` does on sm_120."""
    for image in images:
        symbols = output_of("readelf", "--symbols", "--wide", *image.glob("*.cubin"))
        assert " FUNC " in symbols
        assert not re.findall(r" FUNC .* UND (\S+)", symbols)


def test_sm_80_uses_no_fp64_and_stages_its_rows(images: list[Path]) -> None:
    """CUDA's own cast to FP8 does use it there. LDGSTS is `cp.async`."""
    for image in images:
        (cubin,) = image.glob("*.sm_80.cubin")
        code = output_of(cuda_tool("nvdisasm"), "--print-code", "--no-dataflow", cubin)
        assert " EXIT " in code
        assert not set(re.findall(r"\.F64\b|\bD(?:ADD|FMA|MUL|SETP)\b", code))
        assert "LDGSTS" in code or not re.search(r"tokenyard_(dispatch|combine)", code)
