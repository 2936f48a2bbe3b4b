from pathlib import Path

import pytest

import gpuplan
from planner.search.saved_plans import read_saved_plan
from specs.support.errors import UserError

NON_DEFAULT_HINTS = ["use(layer[3].down, threads=512, rows=1)", "cut(layer[5].up)", "use(layer.attended, threads=64)"]


def get_kernel_configs(report):
    return [dispatch.kernel.config for dispatch in report.plan.dispatches]


@pytest.fixture(scope="module")
def saved_plan(get_model_file, tmp_path_factory):
    model_path, plan_path = (
        get_model_file("smollm2-135m", "q8_0", sparse=True),
        tmp_path_factory.mktemp("plans") / "plan.yaml",
    )
    report = gpuplan.load(model_path).explain(profile="h100", hints=NON_DEFAULT_HINTS)
    report.save(plan_path)
    return model_path, plan_path, report


def test_saved_plan_replays_without_hints_and_round_trips(saved_plan, tmp_path):
    model_path, plan_path, report = saved_plan
    replayed_report = gpuplan.load(model_path, plan=plan_path).explain(profile="h100")
    assert replayed_report.plan.hint_reports[0].rejection_reason is None
    assert (
        get_kernel_configs(replayed_report)
        == get_kernel_configs(report)
        != get_kernel_configs(gpuplan.load(model_path).explain(profile="h100"))
    )
    replayed_report.save(tmp_path / "again.yaml")
    assert (tmp_path / "again.yaml").read_text() == plan_path.read_text()


def test_saved_plan_replays_at_a_context_with_other_position_tables(saved_plan):
    model_path, plan_path, report = saved_plan
    replayed_report = gpuplan.load(model_path, plan=plan_path, context=4096).explain(profile="h100")
    assert replayed_report.plan.hint_reports[0].rejection_reason is None
    assert get_kernel_configs(replayed_report)[10:] == get_kernel_configs(report)[10:]


def test_reads_saved_plan_with_bom_and_crlf(saved_plan, tmp_path):
    (tmp_path / "plan.yaml").write_bytes(b"\xef\xbb\xbf" + saved_plan[1].read_bytes().replace(b"\n", b"\r\n"))
    assert read_saved_plan(tmp_path / "plan.yaml").choices == read_saved_plan(saved_plan[1]).choices


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"tokens": 2, "profile": "h100"}, "other sizes"), ({"profile": "llvmpipe"}, "unsupported")],
)
def test_mismatched_saved_plan_falls_back_to_search(saved_plan, settings, reason):
    report = gpuplan.load(saved_plan[0], plan=saved_plan[1]).explain(**settings)
    assert reason in report.plan.hint_reports[0].rejection_reason
    assert get_kernel_configs(report) == get_kernel_configs(
        gpuplan.load(saved_plan[0]).explain(hints=["cut(layer[5].up)"], **settings)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("plan: 2\nkernels:", "upgrade"),
        ("kernels: []", "requires the keys"),
        ("plan: 1\nkernels:\n  - kernel: rows", "missing the key `config`"),
        ("plan: 1\nkernels:\n  - {kernel: rows, values: [a], config: {threads: many}}", "non-negative integer"),
    ],
)
def test_rejects_malformed_file_with_line_number(tmp_path, text, cause):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"plan.yaml:\d: .*{cause}"):
        read_saved_plan(tmp_path / "plan.yaml")


def test_format_version_1_replays():
    root = Path(gpuplan.__file__).parent.parent
    model = gpuplan.load(root / "specs/examples/scores.yaml", plan=root / "tests/formats/plan-1.yaml")
    report = model.explain(profile=root / "tests/formats/profile-1.json")
    assert report.plan.hint_reports[0].rejection_reason is None
    assert report.plan.profile.subgroup == 32
