"""What the runtime tells the driver, and makes of its answers. Needs no GPU."""

import threading
from dataclasses import replace
from pathlib import Path

import pytest

from gemmtune_kernels.backends.families.planned import PlannedKernel
from gemmtune_kernels.runtime import devices
from gemmtune_kernels.values.arguments import MatrixParam, Operands, pack_gemm_args
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.values.errors import GemmtuneError
from gemmtune_kernels.values.plan import Axis, Grid, KernelSource, LaunchPlan, TensorMap
from gemmtune_kernels.values.spec import LaunchSpec

pytest.importorskip("cuda.bindings", reason="needs a CUDA extra")

from tests.kernels.runtime.fake_driver import run, say, tensor_maps

PLAN = LaunchPlan(
    source=KernelSource(str(Path(__file__).with_name("probes.cu")), "report"),
    grid=Grid(tile_m=16, blocks_per_token_tile=6),
    threads=160,
    shared_bytes=100_000,
    cluster=3,
    tensor_maps=(
        TensorMap("a", 2, 512, 64, (Axis(None, 16),), 128),
        None,
        TensorMap("b", 2, 512, 64, (Axis(8, 8), Axis(2, 2, 64), Axis(4, 1, None)), 128),
    ),
    n=128,
    k=512,
)
SPEC = LaunchSpec("probe", 1)
WORKSPACE = 0x9000


def operands(m, group_rows=0):
    a, b = MatrixParam(0x1000, 520), MatrixParam(0x2000, 512, rows=group_rows)
    return Operands(m=m, a=a, b=b, d=MatrixParam(0x3000, 128))


def launch_in_turn():
    kernel = PlannedKernel(PLAN, SPEC)
    kernel.launch(operands(17), 0, WORKSPACE)
    kernel.launch(operands(0), 0, WORKSPACE)
    spaced = operands(3, group_rows=200)
    thread = threading.Thread(target=kernel.launch, args=(spaced, 1 << 45, WORKSPACE, True))
    thread.start()
    thread.join()


def test_a_plan_reaches_the_driver_whole():
    first, second = run(launch_in_turn)  # m = 0 launches nothing.
    assert (first["grid"], first["block"]) == ([12, 1, 1], [160, 1, 1])
    assert (first["shared_bytes"], first["cluster"], first["pdl"]) == (100_000, 3, 0)
    assert first["args"] == pack_gemm_args(PLAN, operands(17), WORKSPACE).hex()
    assert tensor_maps(first) == [
        (0x1000, (512, 17), (1040,), (64, 16)),
        None,
        (0x2000, (512, 8, 2, 4), (1024, 64 * 1024, 128 * 1024), (64, 8, 2, 1)),
    ]

    assert (second["grid"], second["stream"], second["pdl"]) == ([6, 1, 1], 1 << 45, 1)
    tokens, _, weights = tensor_maps(second)
    assert (tokens.extents, weights.strides_bytes[-1]) == ((512, 3), 200 * 1024)


def launch_setting_up_early():
    PlannedKernel(PLAN, SPEC).launch(replace(operands(17), sets_up_early=True), 0, WORKSPACE)


def test_a_kernel_that_sets_up_early_is_told_to_read_nothing_yet():
    [launch] = run(launch_setting_up_early)
    assert launch["pdl"] == 1
    assert launch["args"] == pack_gemm_args(PLAN, operands(17), WORKSPACE, pdl=False).hex()


def launch_moved_and_afresh():
    store = TensorMap("d", 2, 128, 64, (Axis(None, 16),), 128)
    kernel = PlannedKernel(replace(PLAN, tensor_maps=(*PLAN.tensor_maps, store)), SPEC)
    given = operands(17)
    move = kernel.mover(given)
    for a, u, d, workspace, stream in (
        (0x1000, 0, 0x3000, 0, 0),
        (0x5000, 0x6000, 0x7000, WORKSPACE, 0),
        (0x5000, 0x6000, 0x7000, WORKSPACE, 9),
        (0x1000, 0, 0x7000, 0, 9),
    ):
        move(a, u, d, workspace, stream)()
        a, u, d = (
            param._replace(address=at) for param, at in ((given.a, a), (given.u, u), (given.d, d))
        )
        kernel.launch(replace(given, a=a, u=u, d=d), stream, workspace)


def moved():
    given = operands(17)
    a, d = given.a._replace(address=0x5000), given.d._replace(address=0x7000)
    return replace(given, a=a, u=given.u._replace(address=0x6000), d=d)


def test_a_moved_launch_is_the_one_that_would_be_worked_out_afresh():
    launches = run(launch_moved_and_afresh)
    assert launches[::2] == launches[1::2]
    assert launches[2]["args"] == pack_gemm_args(PLAN, moved(), WORKSPACE).hex()
    assert len({str(launch) for launch in launches}) == 4


def test_pdl_is_dropped_before_hopper():
    assert [launch["pdl"] for launch in run(launch_in_turn, arch=80)] == [0, 0]


def list_and_launch():
    try:
        (gpu,) = devices.list_gpus()
        say([gpu.name, gpu.uuid, gpu.device_class.name])
        PlannedKernel(PLAN, SPEC).launch(operands(1), 0)
    except GemmtuneError as error:
        say(f"{type(error).__name__}: {error}")


def test_an_h100_is_of_the_catalogued_class():
    uuid = "GPU-00112233-4455-6677-8899-aabbccddeeff"
    assert run(list_and_launch)[0] == ["Fake GPU", uuid, CATALOGUE["h100"].name]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"init_status": 100}, "NoGpu: the NVIDIA driver offers no GPU (CUDA_ERROR_NO_DEVICE)"),
        ({"arch": 75}, "NoGpu: gemmtune needs a GPU of sm_80 or later, and found sm_75"),
        ({"launch_status": 700}, "GpuFault: cuLaunchKernelEx failed with CUDA_ERROR_ILLEGAL_ADD"),
        ({"launch_status": 2}, "GpuBusy: "),
        ({"launch_status": 701}, "CudaError: "),
    ],
)
def test_a_failure_is_sorted_by_what_can_be_done_about_it(settings, error):
    assert run(list_and_launch, **settings)[-1].startswith(error)


def launch_without_a_workspace():
    with pytest.raises(GemmtuneError) as refusal:
        PlannedKernel(PLAN, replace(SPEC, workspace_bytes=256)).launch(operands(1), 0)
    say(str(refusal.value))


def test_a_launch_that_lacks_its_workspace_is_refused():
    (refusal,) = run(launch_without_a_workspace)
    assert "needs a workspace of 256 bytes" in refusal
