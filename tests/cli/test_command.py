"""The `tokenyard` command, run as a user would run it. `--build DIR` says which build's."""

import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

TRACE = Path(__file__).with_name("six_tokens.csv")

# Open MPI leaks. It must keep to shared memory and loopback, and run on few cores and as any user.
OPEN_MPI = {
    "ASAN_OPTIONS": "detect_leaks=0",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


class Command:
    """Arguments are strings of words, or paths."""

    def __init__(self, build, device):
        self.program = [build / "tokenyard"]
        assert self.program[0].exists(), f"{build} has no command: see CONTRIBUTING.md"
        self.device = device
        self.small = f"--device {device} --hidden 200 --iterations 2"
        self.environment = dict(os.environ)
        if device == "cuda":
            emulator = build / "tests/emulator"
            if not (emulator / "libcuda.so.1").exists():
                pytest.skip("needs the emulator")
            self.environment["LD_LIBRARY_PATH"] = str(emulator)

    def emulate(self, **settings):
        self.environment |= {f"TY_EMULATOR_{k.upper()}": str(v) for k, v in settings.items()}

    def run(self, *arguments, status=0):
        words = [w for a in arguments for w in (a.split() if isinstance(a, str) else [a])]
        result = subprocess.run(
            self.program + words, env=self.environment, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def bench(self, *arguments, **expected):
        """Returns the report, which must be one line and hold the expected values."""
        (line,) = self.run("bench --json", self.small, *arguments).stdout.splitlines()
        report = json.loads(line)
        expected["wrong"] = 0
        assert {key: report[key] for key in expected} == expected
        return report

    def prints(self, pattern, *arguments):
        assert re.search(pattern, self.run(*arguments).stdout, re.DOTALL)

    def refuses(self, pattern, *arguments):
        result = self.run(*arguments, status=2)
        assert re.search(pattern, result.stderr, re.DOTALL)
        assert not result.stdout


@pytest.fixture
def build(request):
    return request.config.getoption("--build").resolve()


@pytest.fixture(params=["cpu", pytest.param("cuda", id="emulated", marks=pytest.mark.slow)])
def command(build, request):
    return Command(build, request.param)


@pytest.fixture
def on_cpu(build):
    return Command(build, "cpu")


@pytest.fixture
def emulated(build):
    return Command(build, "cuda")


@pytest.fixture
def with_mpi(build, on_cpu):
    if not (build / "tokenyard-mpi").exists():
        pytest.skip("needs MPI")
    on_cpu.environment["ASAN_OPTIONS"] = OPEN_MPI["ASAN_OPTIONS"]
    return on_cpu


@pytest.mark.parametrize(
    "job",
    [
        "--ranks 2 --tokens 9 --timing turns",
        "--ranks 3 --tokens 40 --max-tokens 8 --timing together --routing zipf",
    ],
    ids=["turns", "together"],
)
def test_every_kind_of_call(command, job):
    for flags in itertools.product(
        ["--layout expert", "--layout rank"],
        ["--sum exact", "--sum per_rank"],
        ["--dtype bf16", "--dtype fp8"],
        ["", "--in-place"],
    ):
        command.bench(job, *flags)


@pytest.mark.parametrize("dtype", ["mxfp8", "nvfp4"])
def test_microscaled_formats(command, dtype):
    command.bench("--ranks 2 --tokens 70 --hidden 96 --experts 4 --top-k 2 --dtype", dtype)
    command.refuses(f"--hidden is 72, but --dtype {dtype}", "bench --hidden 72 --dtype", dtype)


def test_unusual_jobs(command):
    command.bench("--ranks 3 --tokens 9 --processes --in-place --routing grouped")
    command.bench("--ranks 2 --tokens 40 --timing together --pace 4,2,3,8,12 --window-memory host")
    command.bench("--ranks 1 --tokens 1 --experts 1")
    command.bench("--ranks 4 --tokens 3 --experts 2 --in-place")
    command.bench("--ranks 2 --tokens 0")


def test_figures(command):
    """Rank 0 holds experts 0 and 1, and of its three tokens two leave it; of rank 1's, two do."""
    job = ("--ranks 2 --tokens 3 --routing", TRACE)
    rows = {"dispatch_link_rows": 4, "combine_link_rows": 6}
    report = command.bench(*job, "--dtype bf16", experts=4, top_k=2, dispatch_bytes=4400, **rows)
    for key in ("dispatch_us", "combine_us", "copy_us", "combine_copy_us", "window_bytes"):
        assert report[key] > 0, key
    command.bench(*job, "--sum per_rank --processes", dispatch_link_rows=4, combine_link_rows=4)
    table = r"\ndispatch +\d.*\ncombine +\d.*Wrong elements: 0"
    command.prints(table, "bench", command.small, "--ranks 2 --tokens 3")


def test_hosts(command, tmp_path):
    """Four ranks of one expert each, in the islands {0, 1} and {2, 3}. All choose 2 and 3."""
    (tmp_path / "far.csv").write_text("2,3\n")
    far = (
        "--hosts 2 --ranks 4 --tokens 5 --dtype bf16 --layout rank --routing",
        tmp_path / "far.csv",
    )
    report = command.bench(
        *far,
        hosts=2,
        route="direct",
        dispatch_link_rows=30,
        dispatch_network_rows=20,
        combine_network_rows=20,
        # A header each way between 4 pairs, and their packed rows one way.
        dispatch_network_writes=12,
        combine_network_writes=12,
        dispatch_own_bytes=4000,
        dispatch_island_bytes=4000,
        dispatch_network_bytes=8000,
    )
    assert re.search("net|tcp", report["provider"])
    command.bench(
        *far,
        "--route relayed --processes",
        dispatch_network_rows=10,
        combine_network_rows=10,
        combine_network_bytes=4000,
    )
    shuffled = "--hosts 3 --ranks 5 --tokens 257 --sum per_rank --shuffle 0"
    command.bench(shuffled, hosts=3, route="relayed", shuffled=True)
    table = "2 islands, route direct.*own rank +island +GB/s +network"
    command.prints(table, "bench", command.small, *far)

    alone = "--ranks 2 --tokens 3 --route relayed"
    command.bench(alone, dispatch_network_rows=0, dispatch_network_writes=0)
    assert "one island" in command.run("bench", command.small, alone).stderr


def test_late_ranks(command):
    """The figures are medians, and the bounds far from both zero and the delay."""
    tiny = "--ranks 4 --tokens 2 --experts 4 --top-k 2 --iterations 5"
    report = command.bench(tiny, "--late 2:300000", late_rank=2)
    for call in ("dispatch", "combine"):
        for key in ("us", "late_us", "wait_us"):
            assert report[f"{call}_{key}"] > 150_000, key
        for key in ("moving_us", "on_time_us"):
            assert report[f"{call}_{key}"] < 150_000, key
    command.bench(tiny, "--late 2-3:100000 --hosts 2", late_ranks=[2, 3])
    table = r"late us +moving us.*Late ranks: 0\."
    command.prints(table, "bench", command.small, tiny, "--late 0:100000")
    command.bench(tiny, "--timing turns", late_rank=-1)


@pytest.mark.parametrize(
    "value", ["3", "3:", ":4", "-1:4", "3:-4", "5-2:4", "1:4ms", "1:99999999999999999999"]
)
def test_malformed_lateness(on_cpu, value):
    on_cpu.refuses(f"--late takes RANK:MICROSECONDS.*not '{value}'", "bench --late", value)


REFUSALS = {
    "bench --ranks 4 --late 2-4:1": "--late names rank 4, but the ranks are 0 to 3",
    "bench --late 0:1 --timing turns": "--late needs --timing together",
    "frobnicate": "'frobnicate' is not a command",
    "bench --colour": "no flag '--colour'",
    "bench --ranks": "--ranks needs a value",
    "bench --ranks 0": "--ranks takes a whole number from 1 to 1024, not '0'",
    "bench --tokens 4k": "not '4k'",
    "bench --hidden 99999999999999999999": "not '99999999999999999999'",
    "bench --layout token": "--layout takes expert or rank, not 'token'",
    "bench --experts 4 --top-k 5": "only 4 of the 4 experts",
    "bench --routing unifrom": "No such file",
    "bench --device cpu --path avx9": "--path takes avx512, avx2 or portable .* not 'avx9'",
    "bench --device cpu --path bulk": "not 'bulk'",
    "bench --device cpu --window-memory device": "--window-memory device is a GPU's",
    "bench --timing turns --processes": "cannot go with --processes",
    "bench --timing last": "--timing last is for decode",
    "bench --timing turns --tokens 9 --max-tokens 8": "--tokens 9 must fit --max-tokens 8",
    "bench --ranks 1024 --tokens 16000000": "needs about [0-9.]+ PB",
    "bench --hosts 3 --ranks 2": "--hosts is 3, but there are only 2 ranks",
    "bench --route scenic": "--route takes auto or direct or relayed, not 'scenic'",
    "bench --hosts 2 --timing turns": "--hosts needs --timing together",
    "transfers --only gather": "--only takes a name .* not 'gather'",
    "transfers --device cpu --only lookup_host": "--only lookup_host does not apply",
    "transfers --device cpu --path avx9": "not 'avx9'",
    "transfers --row-bytes 100": "--row-bytes is 100",
    "transfers --tokens 3": "transfers has no flag '--tokens'",
}


@pytest.mark.parametrize("line", REFUSALS)
def test_refusals(on_cpu, line):
    on_cpu.refuses(REFUSALS[line], line)


def test_flags_that_contradict_the_routing_file(on_cpu):
    on_cpu.refuses("goes after --routing", "bench", TRACE)
    on_cpu.refuses("--top-k is 8, but .* has 2", "bench --top-k 8 --routing", TRACE)
    on_cpu.refuses(
        "--experts is 3, but line 3 .* names expert 3", "bench --experts 3 --routing", TRACE
    )


def test_files_that_bench_leaves_to_python(on_cpu, tmp_path):
    for name in ("a.npy", "a.npz", "a.pt", "a.JSON", "a.jsonl"):
        (tmp_path / name).write_text("3,0\n")
        on_cpu.refuses(f"python -m tokenyard convert .*{name}", "bench --routing", tmp_path / name)
    (tmp_path / "totals.csv").write_text("expert,count\n0,90\n1,4\n")
    on_cpu.refuses("totals .* python -m tokenyard plan", "bench --routing", tmp_path / "totals.csv")


def test_a_file_past_the_limit_is_not_read(on_cpu, tmp_path):
    """Its zeros would get another message."""
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate((256 << 20) + 1)
    on_cpu.refuses("larger than the limit of 256 MiB", "bench --routing", tmp_path / "large.csv")


def test_paths_of_a_gpu(emulated):
    emulated.refuses("--path takes bulk or vector .* not 'avx2'", "bench --path avx2")
    for path in ("bulk", "vector"):
        emulated.bench("--ranks 2 --tokens 1 --path", path, path=path)


def test_version_and_help(on_cpu):
    on_cpu.prints(r"^tokenyard \d+\.\d+\.\d+\n\Z", "--version")
    on_cpu.prints("bench.*doctor", "--help")
    on_cpu.prints("--routing", "bench --help")


def test_doctor(command):
    command.prints(f"{command.device} +exact", "doctor")


@pytest.mark.slow
def test_two_gpus(emulated):
    emulated.emulate(devices=2)
    emulated.bench("--ranks 3 --tokens 9", devices=2, window_memory="device")
    emulated.emulate(peer_access=0)
    emulated.prints(
        "GPU 0 cannot reach 1.*cuda +exact, by path [a-z]+ with windows in host memory", "doctor"
    )


@pytest.mark.slow
def test_doctor_explains_the_sm_budget(emulated):
    emulated.emulate(sms=132)
    emulated.prints(
        "44 of 132 for 16 GPUs on two hosts: the bandwidths of NVLink and the network are unk",
        "doctor",
    )
    emulated.emulate(nvlinks=18)
    emulated.prints("450 GB/s each way.*26 of 132 for 8 GPUs on one host: NVLink", "doctor")


def test_bench_keeps_to_the_sm_budget(emulated):
    emulated.emulate(sms=24, nvlinks=2, devices=2)
    emulated.bench("--ranks 2 --tokens 300", sms=6)
    emulated.bench("--ranks 2 --tokens 300 --sms 12", sms=12)
    emulated.bench("--ranks 4 --tokens 9", sms=12)  # no link lies between ranks that share a GPU


def test_the_layer_refuses_what_it_cannot_run(on_cpu):
    on_cpu.environment["CUDA_VISIBLE_DEVICES"] = ""
    on_cpu.prints("--weights fp8", "bench --layer --help")
    on_cpu.refuses("needs a Hopper GPU", "bench --layer")
    on_cpu.refuses("--inner is 100, .* multiples of 128", "bench --layer --inner 100")
    on_cpu.refuses("fp4", "bench --layer --weights fp4")
    on_cpu.refuses("bench --layer has no flag '--sms'", "bench --sms 4 --layer")
    on_cpu.refuses("unexpected 'fp8'; see tokenyard bench --layer", "bench --layer fp8")


@pytest.mark.cuda
@pytest.mark.parametrize("flags", ["--weights bf16", "--ranks 3 --max-tokens 300"])
def test_the_layer(build, flags):
    shape = "--tokens 600 --hidden 384 --inner 256 --experts 9"
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    command = Command(build, "cpu")  # so that it has no emulator
    report = json.loads(command.run("bench --layer --json --iterations 1", shape, flags).stdout)
    assert report["unequal_tokens"] == 0
    assert 0 < report["error"] < 0.023
    assert all(report[way]["us"] > 0 for way in ("gemms_alone", "unfused", "fused"))


def test_transfers(command):
    brief = f"transfers --device {command.device} --megabytes 1 --room 1 --iterations 1"
    names = "send receive stream all_gather reduce_scatter all_reduce weights gradients"
    for flags in ("--ranks 3", "--ranks 4 --hosts 2 --row-bytes 48", "--ranks 2 --processes"):
        report = json.loads(command.run(brief, "--json", flags).stdout)["transfers"]
        assert all(report[name]["of_copy"] > 0 for name in names.split())
        assert report.keys() & {"lookup", "lookup_host"}
        assert all(figures["wrong"] == 0 for figures in report.values())
    assert report["all_reduce"]["copy_bytes"] == 1310720  # it reads 1.5 MiB and writes 1
    command.prints("of copy\nweights [^\n]*%\nbarrier", brief, "--ranks 2 --only weights")
    command.refuses("--hosts is 3, but there are only 2", brief, "--ranks 2 --hosts 3")
    command.refuses(
        "lower --megabytes", f"transfers --device {command.device} --megabytes 4096 --ranks 200"
    )


@pytest.mark.parametrize(
    "flags", ["--dtype bf16 --layout rank", "--layout rank", "--sum exact", "--sum per_rank"]
)
def test_baseline(with_mpi, flags):
    report = with_mpi.bench("--baseline mpi --ranks 3 --tokens 5 --routing", TRACE, flags)
    assert report["baseline_us"] > 0


def test_baseline_across_hosts(with_mpi):
    job = "--baseline mpi --hosts 2 --ranks 3 --tokens 5 --route relayed --layout rank"
    assert with_mpi.bench(job)["baseline_us"] > 0


def test_baseline_refusals(with_mpi, tmp_path):
    with_mpi.refuses("has no --dtype nvfp4", "bench --baseline mpi --dtype nvfp4")
    with_mpi.refuses("runs on the CPU", "bench --baseline mpi --device cuda")
    with_mpi.program = [shutil.copy(*with_mpi.program, tmp_path)]  # without tokenyard-mpi beside it
    with_mpi.refuses("install Open MPI", "bench --baseline mpi")


def test_under_mpirun(with_mpi):
    with_mpi.program = ["mpiexec", "-n", "3", *with_mpi.program]
    with_mpi.environment |= OPEN_MPI
    assert with_mpi.bench("--tokens 9 --baseline mpi", ranks=3, hosts=1)["baseline_us"] > 0
    report = with_mpi.bench("--tokens 9 --hosts 2 --route relayed --layout rank")
    assert report["dispatch_network_rows"] > 0
    with_mpi.refuses("--ranks is 2, but each of the launcher's 3 processes", "bench --ranks 2")
    with_mpi.run("bench", with_mpi.small, "--path sideways", status=2)


def test_calls_are_nvtx_ranges(emulated, build):
    emulated.environment["NVTX_INJECTION64_PATH"] = str(
        build / "tests/emulator/libemulator_nvtx.so"
    )
    lines = emulated.run("bench", emulated.small, "--ranks 1 --tokens 2").stderr.splitlines()
    assert {"push tokenyard.dispatch_send", "push tokenyard.combine_receive"} <= set(lines)
    assert lines.count("pop") == sum(line.startswith("push ") for line in lines)


def test_window_memory_from_the_environment(emulated):
    emulated.environment["TOKENYARD_WINDOW_MEMORY"] = "host"
    result = emulated.run("bench", emulated.small, "--ranks 2 --tokens 2 --json")
    assert json.loads(result.stdout)["window_memory"] == "host"
    emulated.run("bench --device cpu --hidden 8 --ranks 2 --tokens 2 --iterations 1")
    emulated.environment["TOKENYARD_WINDOW_MEMORY"] = "gpu"
    result = emulated.run("bench", emulated.small, "--ranks 2 --tokens 2", status=2)
    assert '"gpu", but must be device or host' in result.stderr


def test_links_that_lose_data_are_found_at_creation(emulated):
    emulated.emulate(devices=2, peer_access=2)
    flags = emulated.small, "--ranks 2 --tokens 2"
    result = json.loads(emulated.run("bench", *flags, "--json").stdout)
    assert (result["wrong"], result["window_memory"]) == (0, "host")
    assert "ranks 0 and 1 is granted, but loses data" in result["fallback"]
    assert "loses data" in emulated.run("bench", *flags, "--window-memory device", status=1).stderr


def test_each_links_share_of_its_peak(emulated):
    emulated.emulate(devices=2)
    flags = emulated.small, "--tokens 4 --experts 2 --top-k 2 --dtype bf16 --json"
    result = json.loads(emulated.run("bench", *flags, "--ranks 2").stdout)
    assert [link["rank"] for link in result["links"]] == [0, 1] and not result["fallback"]
    for link, call in itertools.product(result["links"], ("dispatch", "combine")):
        reached = link[f"{call}_share"] * link["peak_gbs"]
        assert reached == pytest.approx(result[f"{call}_gbs"], rel=0.01) and reached > 0
    assert json.loads(emulated.run("bench", *flags, "--ranks 3").stdout)["links"] == []


def test_a_sweep_of_sm_budgets(emulated):
    emulated.emulate(sms=6)
    flags = emulated.small, "--ranks 2 --tokens 2 --sweep"
    lines = emulated.run("bench", *flags, "--json").stdout.splitlines()
    assert [json.loads(line)["sms"] for line in lines] == [6, 4, 2, 1]
    table = emulated.run("bench", *flags, "--timing together").stdout
    assert [line.split()[0] for line in table.splitlines()[-3:]] == ["SMs", "2", "1"]
    assert "--sms" in emulated.run("bench", *flags, "--sms 2", status=2).stderr
    assert "CPU" in emulated.run("bench --device cpu --sweep", status=2).stderr


@pytest.mark.slow
def test_doctor_tries_every_pair_of_gpus(emulated):
    emulated.emulate(devices=3, sms=1, peer_access=2)
    found = json.loads(emulated.run("doctor --json").stdout)
    assert found["works"] and len(found["gpus"]) == 3
    assert [pair["gpus"] for pair in found["pairs"]] == [[0, 1], [0, 2], [1, 2]]
    for pair in found["pairs"]:
        assert not pair["failure"] and "loses data" in pair["fallback"]
        assert min(pair["latency_us"], pair["gbs"], pair["peak_gbs"]) > 0
    assert any(line.startswith("  GPUs 1 and 2   exact; ") for line in found["report"])
