"""The examples and the layer benchmark, under torchrun, on a tiny model folder."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from test_nn_transformers import VOCABULARY, build, transformers

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def torchrun(ranks, device, script, *arguments):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", ROOT / script, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Token 7 is the word "w7"."""
    import tokenizers

    path = tmp_path_factory.mktemp("model")
    vocabulary = {words([token]): token for token in range(VOCABULARY)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="w0")
    tokenizer.save_pretrained(path)
    build("qwen3_moe").save_pretrained(path)
    return path


def test_train_lowers_the_loss(device):
    output = torchrun(2, device, "examples/train.py", "--steps=30")
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert first > 5
    assert last < 3.2


def test_a_job_survives_a_rank_and_takes_its_replacement():
    output = torchrun(3, "cpu", "examples/survive.py", "--kill=1")
    news = re.findall(r"without ranks (\[.*\]), (\d+) tokens .* sum is (\S+)", output)
    before, *_, after = news
    assert before == after
    assert before[:2] == ("[]", "0")
    assert any(gone == "[1]" and int(lacking) > 0 for gone, lacking, _ in news)


def test_fine_tuning_resumes_on_fewer_ranks(folder, tmp_path):
    text = tmp_path / "text"
    text.write_text(words((1 + torch.arange(400) % 7).tolist()))

    def losses(ranks, output, steps, *more):
        options = ["--model", folder, "--dtype=float32", "--context=12", "--save-steps=3", *more]
        script = "examples/fine_tune.py", text, tmp_path / output, f"--steps={steps}"
        torchrun(ranks, "cpu", *script, *options)
        state = (tmp_path / output / f"checkpoint-{steps}/trainer_state.json").read_text()
        return [entry["loss"] for entry in json.loads(state)["log_history"]]

    losses(2, "resumed", 3)
    curve = losses(1, "resumed", 6, "--resume")
    assert curve == pytest.approx(losses(1, "alone", 6), rel=1e-4)
    assert len(curve) == 6
    ours, theirs = (
        load_file(tmp_path / f"{run}/adapter_model.safetensors") for run in ("resumed", "alone")
    )
    assert all(tensor.any() for tensor in ours.values())  # half of them start as zeros
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("prompts", [[[5, 6, 7], [9], [11, 3]], [[4, 8]]], ids=["three", "one"])
def test_generate_says_what_the_whole_model_says(device, folder, prompts):
    options = ["--model", folder, "--max-new-tokens=6"]
    output = torchrun(2, device, "examples/generate.py", *options, *map(words, prompts))
    model, expected = build("qwen3_moe"), ""
    for index, prompt in enumerate(prompts):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        answer = [token for token in tokens[0, len(prompt) :].tolist() if token]
        expected += f"[rank {index % 2}] {words(prompt)}\n{words(answer)}\n\n"
    assert output == expected


def test_bench_reads_the_recorded_routing(device, folder, tmp_path, request):
    tokens, text, trace = torch.arange(1, 41), tmp_path / "text", tmp_path / "my routing.csv"
    text.write_text(words(tokens.tolist()), encoding="utf-8-sig")
    options = ["--model", folder, "--layer=1", "--context=16"]
    output = torchrun(2, device, "examples/record_routing.py", text, trace, *options)

    model, expected = build("qwen3_moe"), []
    for sequence in tokens.split(16):
        logits = model(sequence[None], output_router_logits=True).router_logits[1]
        top, ids = logits.detach().topk(2)
        expected.append(torch.cat([ids, top.softmax(-1)], dim=1))
    header, *lines = csv.reader(trace.read_text().splitlines())
    assert header == ["expert_0", "expert_1", "weight_0", "weight_1"]
    recorded = torch.tensor([list(map(float, line)) for line in lines])
    torch.testing.assert_close(recorded, torch.cat(expected), rtol=0, atol=1e-4)

    # The command that the example suggests. Rank 1 holds experts 4 to 7, and tokens 20 to 39.
    program, *arguments = shlex.split(output.splitlines()[-1])
    arguments += ["--device=cpu", "--ranks=2", "--tokens=20", "--json"]
    folders = [str(request.config.getoption("--build").resolve()), *os.get_exec_path()]
    environment = os.environ | {"PATH": os.pathsep.join(folders)}
    report = json.loads(subprocess.check_output([program, *arguments], env=environment))
    away = (recorded[:, :2] >= 4) != (torch.arange(40) >= 20)[:, None]
    assert report["wrong"] == 0
    assert report["dispatch_link_rows"] == away.any(dim=1).sum()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_layer_benchmark_agrees_with_its_baseline(device, ranks):
    shape = ["--hidden=64", "--intermediate=32", "--experts=8", "--top-k=2", "--batch-tokens=200"]
    report = json.loads(
        torchrun(ranks, device, "benchmarks/layer.py", *shape, "--seconds=0", "--json")
    )
    assert report["fair"] == (ranks == 1 or (device == "cuda" and torch.cuda.device_count() > 1))
    assert {case["case"] for case in report["cases"]} >= {"decode", "prefill", "training"}
    assert all(case["difference"] < 2e-2 for case in report["cases"])
