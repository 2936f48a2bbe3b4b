"""An encoder-decoder that reads text works through every interface that takes a prompt."""

import json
import math

import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

import gpuplan
from executors.verification import buffer_inspection
from gpuplan.api import check_workloads, plan_check
from gpuplan.diagnostics import bench
from specs.ir.op_definitions import ATTENTION_OPS
from specs.ir.opcodes import Op
from specs.support.errors import UserError
from tests.support.encoder_decoders import SPEC, assert_greedy_output
from tests.support.engine_models import VOCAB_SIZE
from tests.support.spec_helpers import write_checkpoint, write_spec
from tests.support.stub_models import run_test_server

PROMPT, PROMPT_TOKEN_IDS = "w5 w6 w7", [5, 6, 7, 1]


@pytest.fixture
def model_files(tmp_path):
    """As in T5, the tokenizer appends `</s>` to a text, and a word's token starts with a space."""
    pieces = ["<unk>", "</s>", *(f"▁w{token_id}" for token_id in range(2, VOCAB_SIZE))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1) for piece in pieces], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_checkpoint(tmp_path, {"is_encoder_decoder": True, "eos_token_id": 1}, {"unused": [0]})
    return tmp_path, write_spec(tmp_path, SPEC + "checkpoint:\n  hf: {ignore: [unused]}\n")


@pytest.fixture
def model(model_files):
    return gpuplan.load(*model_files, "numpy", context=256)


@pytest.mark.parametrize("interface", ["generate", "run", "batch", "serve"])
def test_encoder_reads_the_prompt(interface, model, model_files, run_cli, tmp_path):
    options = [model_files[0], "--spec", model_files[1], "--device", "numpy", "--context", 256, "-n", 4, "--temp", 0]
    if interface == "generate":
        text = "".join(model.generate(PROMPT, 4, temperature=0))
    elif interface == "serve":
        with run_test_server(model) as client:
            completion = client.completions.create(model="any", prompt=PROMPT, max_tokens=4, temperature=0)
        assert completion.usage.prompt_tokens == len(PROMPT_TOKEN_IDS)
        text = completion.choices[0].text
    elif interface == "batch":
        (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": PROMPT}))
        run_cli("batch", *options, "--input", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
        text = json.loads((tmp_path / "out.jsonl").read_text())["text"]
    else:
        text = run_cli("run", *options, "-p", PROMPT)[1].removesuffix("\n")
    token_ids = [int(word.removeprefix("w")) for word in text.split(" ")]
    assert len(token_ids) == 4
    assert_greedy_output(tmp_path, PROMPT_TOKEN_IDS, token_ids)


def test_prompt_gets_one_end_token(model):
    assert model.encode(PROMPT) == model.encode(f"{PROMPT}</s>") == PROMPT_TOKEN_IDS
    with pytest.raises(UserError, match="The prompt is empty"):
        model.encode("")


def test_bench_measures_the_encoder_as_prefill(model, monkeypatch):
    monkeypatch.setattr(bench, "WARM_UP_SECONDS", 0)
    assert [row["test"] for row in bench.run_benchmark(model.engine, 8, 2, 0, 2, 1)] == ["pp8", "tg2"]


def test_step_plan_excludes_the_encoder(model):
    def find_attention_ops(**options):
        return ATTENTION_OPS & {node.op for node in model.explain(profile="h100", **options).plan.graph.list_nodes()}

    assert find_attention_ops() == {Op.PAGED_ATTENTION}
    assert find_attention_ops(encoder=True, dims={"S": 8}) == {Op.ATTENTION}


@pytest.mark.slow
def test_check_covers_the_encoder_and_cross_attention(model_files, device, monkeypatch):
    model = gpuplan.load(*model_files, device, context=64)
    workload = check_workloads.create_check_workload(model, dims={"S": 70}, encoder=True)
    assert plan_check.check_plan(model, workload).mismatch is None
    workload = check_workloads.create_check_workload(model, tokens=1)
    assert plan_check.check_plan(model, workload).mismatch is None

    def create_mismatched_caches(executable):
        caches = buffer_inspection.randomize_encoder_caches(executable)
        return {node: math.pi * array for node, array in caches.items()}

    monkeypatch.setattr(plan_check, "randomize_encoder_caches", create_mismatched_caches)
    assert plan_check.check_plan(model, workload).mismatch is not None
