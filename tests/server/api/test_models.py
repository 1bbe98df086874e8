import pytest

from gemmtune.protocol.wire import encode_problem
from gemmtune.v1 import tuner_pb2 as pb
from gemmtune_kernels.problem.problem import Problem
from gemmtune_server.store import models
from tests.server.api.calls import refused
from tests.server.samples import PROBLEM


def layer(name="mlp.down_proj", count=32, m=1, groups=0, expert_ranks=1):
    problem = encode_problem(Problem(m, 4096, 4096, groups=groups))
    return pb.ModelLayer(name=name, count=count, one_token=problem, expert_ranks=expert_ranks)


def listed(stub):
    return stub.ListModels(pb.ListModelsRequest()).models


def test_a_model_is_known_by_its_name_and_its_layers(connect, database_url):
    stub, layers = connect(database_url), [layer(), layer("lm_head", 1)]
    tuned = stub.AddModel(pb.AddModelRequest(name="tiny", layers=layers)).id
    in_halves = [layers[1], layer(count=16), layer(count=16)]
    assert stub.ReportModel(pb.ReportModelRequest(name="tiny", layers=in_halves)).id == tuned
    stub.ReportModel(pb.ReportModelRequest(name="tiny", layers=layers[:1]))
    other, first = listed(stub)
    assert (first.id, list(first.layers), list(other.layers)) == (tuned, layers, layers[:1])
    assert first.HasField("serve_time") and first.HasField("tune_time")
    assert not other.HasField("tune_time")


def test_experts_keep_the_number_of_gpus_that_share_them_out(connect, database_url):
    stub, layers = connect(database_url), [layer(groups=8, expert_ranks=4), layer(expert_ranks=0)]
    stub.AddModel(pb.AddModelRequest(name="mixture", layers=layers))
    assert [each.expert_ranks for each in listed(stub)[0].layers] == [4, 1]


def test_served_models_displace_each_other_and_never_a_tuned_one(
    connect, database_url, monkeypatch
):
    monkeypatch.setattr(models, "MAX_SERVED_MODELS", 2)
    stub = connect(database_url)
    stub.AddModel(pb.AddModelRequest(name="tuned", layers=[layer()]))
    for name in ("tuned", "a", "b", "a", "c"):
        stub.ReportModel(pb.ReportModelRequest(name=name, layers=[layer()]))
    assert [model.name for model in listed(stub)] == ["c", "a", "tuned"]


@pytest.mark.parametrize(
    ("name", "layers", "cause"),
    [
        (" ", [layer()], "needs a name"),
        ("tiny", [], "at least one layer"),
        ("é" * 129, [layer()], "at most 256 bytes"),
        ("tiny", [layer("a\0")], "printable"),
        ("tiny", [layer()] * 257, "at most 256 layers"),
        ("tiny", [layer(count=0)], "from 1 to 1,000,000"),
        ("tiny", [layer(m=0)], "must multiply something"),
        ("tiny", [layer(m=1025)], "at most 1,024 rows"),
        ("tiny", [layer(expert_ranks=2)], "otherwise 1, not 2"),
        ("tiny", [layer(groups=8, expert_ranks=-1)], "from 1 to 4,096"),
    ],
    ids=range(10),
)
def test_a_model_past_a_limit_is_refused_whole(connect, name, layers, cause):
    stub = connect()
    with refused("INVALID_ARGUMENT", cause):
        stub.ReportModel(pb.ReportModelRequest(name=name, layers=layers))
    assert not listed(stub)


def test_the_largest_model_is_taken(connect):
    layers = [layer(f"{i:0256}") for i in range(256)]
    assert connect().ReportModel(pb.ReportModelRequest(name="n" * 256, layers=layers)).id


def test_a_rejection_past_its_limit_is_refused(connect):
    usage = pb.Usage(problem=encode_problem(PROBLEM), source=pb.SOURCE_MEASURED, rejections=1)
    usage.rejected_spec, usage.rejection_reason = "portable", "x" * 257
    with refused("INVALID_ARGUMENT", "a reason must be printable and at most 256 bytes"):
        connect().ReportUsage(pb.ReportUsageRequest(device="h100", usage=[usage]))
