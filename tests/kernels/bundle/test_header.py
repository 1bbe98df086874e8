"""The C++ header against a fake driver, which shows what each launch would be."""

import json
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from gemmtune_kernels import backends
from gemmtune_kernels.bundle import BundleError, Choice, write_bundle
from gemmtune_kernels.formats.w4a16 import W4A16
from gemmtune_kernels.problem.problem import Problem
from gemmtune_kernels.runtime import driver
from gemmtune_kernels.values.arguments import MatrixParam, Operands, ScaleParam
from gemmtune_kernels.values.device import CATALOGUE
from gemmtune_kernels.values.spec import LaunchSpec
from tests.kernels.bundle.choices import most_split

pytest.importorskip("cuda.bindings", reason="needs a CUDA extra")

from benchmarks.native import NativeBundle, Refused, build, build_shim
from tests.kernels.runtime.fake_driver import ROOT, driver_folder, run, say, tensor_maps

H100 = CATALOGUE["h100"]
EXAMPLE = ROOT / "docs/examples/launch_bundle.cpp"
DENSE = Problem(16, 4096, 4096)
SPLIT = Problem(256, 1024, 4096, bias=True, reads_c=True)
NARROWING = Problem(512, 1024, 4096, "w4a16")
GATHERED = Problem(16, 1024, 4096, "w4a16", groups=4, a_striding="indexed")
SCALED = Problem(16, 1024, 4096, "fp8", channel_scale=True)
EXPERTS = Problem(16, 1024, 4096, groups=4, activation="gated_silu", gate_up="concatenated")
FAMILY_OF = dict.fromkeys((DENSE, GATHERED, SCALED, EXPERTS), "hopper_small")
FAMILY_OF |= dict.fromkeys((SPLIT, NARROWING), "hopper_persistent")


def operands_for(problem, m):
    """Every address and stride is different, so that a misplaced one shows."""
    offsets = 0x7100 if problem.groups else 0
    indices = 0x7200 if problem.a_striding == "indexed" else 0
    group_rows = problem.n + 40 if problem.key == EXPERTS.key and m > 1 else 0
    scaled = problem.scaling is not None
    return Operands(
        m=m,
        a=MatrixParam(0x7F00_0000_1000, problem.k + 16, offsets, indices, 7 if indices else 0),
        b=MatrixParam(0x7F00_0000_2000, problem.k, rows=group_rows),
        c=MatrixParam(0x3000, problem.n + 24) if problem.reads_c else MatrixParam(),
        d=MatrixParam(0x7F00_0000_4000, problem.n + 8, offsets),
        u=ScaleParam(0x5000, 1, 16, 3) if scaled else ScaleParam(),
        v=ScaleParam(0x6000, 32, 2, 5) if scaled else ScaleParam(),
        bias=0x8000 * problem.bias,
        channel_scale=0x9000 * problem.channel_scale,
        alpha=0.3,
        beta=-0.7 if problem.reads_c else 0.0,
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    write_bundle(folder, H100, [most_split(H100, *pair) for pair in FAMILY_OF.items()])
    return folder


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return build_shim(tmp_path_factory.mktemp("shim"), "-L", driver_folder())


def open_bundle(shim, folder):
    driver.call("cuCtxSetCurrent", 1)
    bundle = NativeBundle(Path(shim), Path(folder))
    bundle.workspace = 0xA000
    return bundle


def launch_both_ways(shim, folder):
    bundle = open_bundle(shim, folder)
    for listed in json.loads(Path(folder, "manifest.json").read_text())["problems"]:
        (kernel,) = listed["kernels"]
        last_m = kernel["last_m"]
        for m, pdl in ((1, False), (13, True), (last_m * 2 // 3, False), (last_m, False)):
            problem = Problem.from_key(listed["key"], m)
            operands = operands_for(problem, m)
            prepared = backends.load(LaunchSpec.from_dict(kernel["spec"]), problem)
            prepared.launch(operands, 0x57, bundle.workspace, pdl)
            bundle.launch(problem.key, operands, 0x57, pdl)


def test_the_driver_cannot_tell_the_header_from_python(shim, folder):
    launches = run(launch_both_ways, shim, folder)
    assert len(launches) == 2 * 4 * len(FAMILY_OF)
    assert launches[1::2] == launches[::2]
    maps = [each for launch in launches for each in tensor_maps(launch) if each]
    assert {len(each.extents) for each in maps} == {2, 5}


def launch_on_many_buffers(shim, folder):
    bundle, right = open_bundle(shim, folder), operands_for(DENSE, 16)
    ((spec, _),) = most_split(H100, DENSE, FAMILY_OF[DENSE]).ranked
    prepared = backends.load(spec, DENSE)
    for i in [*range(300), *range(300)]:  # More than a thread remembers.
        a = MatrixParam(0x1000 + 256 * (i % 150), DENSE.k + 8 * (i // 150))
        prepared.launch(replace(right, a=a), 0x57, bundle.workspace, False)
        bundle.launch(DENSE.key, replace(right, a=a), 0x57)


def test_a_remembered_tensor_map_serves_only_its_own_buffer(shim, folder):
    launches = run(launch_on_many_buffers, shim, folder)
    assert len({str(launch) for launch in launches}) == 300
    assert launches[1::2] == launches[::2]


def launch_without_a_workspace(shim, folder):
    bundle = open_bundle(shim, folder)
    bundle.workspace = 0
    for problem, stream in ((SPLIT, 0x57), (SPLIT, 0x58), (DENSE, 0x57)):
        say(bundle.launch_workspace_bytes(problem.key, 16))
        try:
            bundle.launch(problem.key, operands_for(problem, 16), stream)
        except Refused as refusal:
            say(str(refusal))


def test_each_call_without_a_workspace_holds_one_only_round_its_launch(shim, folder):
    *split, unsplit_bytes, unsplit = run(launch_without_a_workspace, shim, folder)
    assert (unsplit_bytes, unsplit["symbol"]) == (0, "hopper_small")
    fields = json.loads((folder / "manifest.json").read_text())["argument_fields"]
    (offset,) = (field["offset"] for field in fields if field["name"] == "workspace")
    for (size_bytes, taken, launch, freed), stream in ((split[:4], 0x57), (split[4:], 0x58)):
        (address,) = struct.unpack_from("<Q", bytes.fromhex(launch["args"]), offset)
        assert taken == {"allocate": address, "bytes": size_bytes, "stream": stream}
        assert freed == {"free": address, "stream": stream}


def test_a_call_that_fails_keeps_no_workspace(shim, folder):
    _, taken, freed, refusal, *_ = run(launch_without_a_workspace, shim, folder, launch_status=1)
    assert (freed["free"], refusal) == (taken["allocate"], "the launch failed with CUDA_ERROR")
    _, refusal, *_ = run(launch_without_a_workspace, shim, folder, pool_status=2)
    assert refusal.startswith("allocating a workspace")


def call_wrongly(shim, folder):
    bundle, right = open_bundle(shim, folder), operands_for(DENSE, 16)
    gathered, experts = operands_for(GATHERED, 16), operands_for(EXPERTS, 16)
    bundle.launch(DENSE.key, replace(right, m=0), 0)
    for key, operands, bundle.workspace in (
        ("n=1 k=1 dtype=bf16", right, 0),
        (DENSE.key, replace(right, m=17), 0),
        (DENSE.key, replace(right, m=-1), 0),
        (DENSE.key, replace(right, bias=0x100), 0),
        (DENSE.key, replace(right, beta=1.0), 0),
        (DENSE.key, replace(right, d=MatrixParam()), 0),
        (DENSE.key, replace(right, b=MatrixParam(0x100)), 0),
        (DENSE.key, replace(right, a=MatrixParam(0x102, 4096)), 0),
        (DENSE.key, right, 0xA008),
        (GATHERED.key, replace(gathered, a=gathered.a._replace(rows=0)), 0),
        (GATHERED.key, replace(gathered, b=gathered.b._replace(rows=2048)), 0),
        (EXPERTS.key, replace(experts, b=experts.b._replace(rows=1023)), 0),
    ):
        with pytest.raises(Refused) as refusal:
            bundle.launch(key, operands, 0)
        say(str(refusal.value))


def test_a_wrong_call_launches_nothing_and_says_why(shim, folder):
    assert run(call_wrongly, shim, folder) == [
        "the bundle lacks the problem n=1 k=1 dtype=bf16",
        f"the bundle lacks m = 17 of {DENSE.key}",
        f"the bundle lacks m = -1 of {DENSE.key}",
        "the problem takes no bias",
        "beta needs a C to scale",
        "the problem needs d.address",
        "b.stride must be positive",
        "the address and rows of a must be aligned to 16 bytes",
        "the workspace must be aligned to 16 bytes",
        "the problem needs a.rows, the number of rows that it gathers from",
        "the problem takes no b.rows",
        "b.rows must be at least 1024",
    ]


def load_each(shim, *folders):
    for folder in folders:
        with pytest.raises(Refused) as refusal:
            open_bundle(shim, folder)
        say(str(refusal.value))


@pytest.mark.parametrize(("gpu", "named"), [({"arch": 80}, "sm_80"), ({"sms": 114}, "with 114")])
def test_another_gpu_is_refused(shim, folder, gpu, named):
    (refusal,) = run(load_each, shim, folder, **gpu)
    assert "is for sm_90 with 132 SMs" in refusal
    assert named in refusal


def test_a_damaged_or_newer_bundle_is_refused_by_name(shim, folder, tmp_path):
    cubin, manifest = next(folder.glob("*.cubin")).name, "manifest.json"
    harms = [
        (cubin, lambda data: data[:-1] + bytes([data[-1] ^ 1]), f"{cubin} is damaged"),
        (cubin, None, "cannot read"),
        (manifest, None, "cannot read"),
        (manifest, lambda data: b"", "manifest.json is damaged"),
        (manifest, lambda data: data[: len(data) // 2], "manifest.json is damaged"),
        (manifest, lambda data: data.replace(b'ads": ', b'ads": 1'), "manifest.json is damaged"),
        (manifest, lambda data: data.replace(b'ion": 2', b'ion": 3', 1), "format version 3"),
    ]
    copies = [shutil.copytree(folder, tmp_path / str(i)) for i in range(len(harms))]
    for copy, (name, harm, _) in zip(copies, harms, strict=True):
        if harm:
            (copy / name).write_bytes(harm((copy / name).read_bytes()))
        else:
            (copy / name).unlink()
    for refusal, (name, _, reason) in zip(run(load_each, shim, *copies), harms, strict=True):
        assert name in refusal
        assert reason in refusal


def test_the_manifest_says_what_each_weight_must_hold(folder):
    problems = json.loads((folder / "manifest.json").read_text())["problems"]
    packing = {problem["key"]: problem["weight_packing"] for problem in problems}
    assert packing[SCALED.key] == {"layout": "plain", "scaling": "block"}
    assert packing[EXPERTS.key] == {"layout": "plain", "gate_up": "concatenated"}
    packed = {"layout": "int4", "version": 1, "group_size": 128}
    assert packing[GATHERED.key] == packed | {
        "bytes": W4A16.byte_layout(128).matrix_bytes(1024, 4096)
    }


def test_writing_again_drops_old_cubins_and_spares_other_files(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "mine.cubin").write_text("not the bundle's")
    write_bundle(copy, H100, [most_split(H100, DENSE, FAMILY_OF[DENSE])])
    (listed,) = json.loads((copy / "manifest.json").read_text())["problems"]
    kept = {"mine.cubin", listed["kernels"][0]["cubin"]["file"]}
    assert {path.name for path in copy.glob("*.cubin")} == kept


def test_a_foreign_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(BundleError, match="not a bundle's manifest"):
        write_bundle(tmp_path, H100, [Choice(DENSE, [])])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_the_example_compiles_against_the_bundles_own_headers(folder, tmp_path):
    assert build(EXAMPLE, tmp_path / "example.o", "-c", include=folder / "include").exists()


@pytest.mark.gpu
def test_the_example_runs(tmp_path):
    from gemmtune_kernels.runtime.devices import gpu_info

    write_bundle(tmp_path, gpu_info().device_class, [Choice(DENSE, [])])
    example = build(EXAMPLE, tmp_path / "example", "-l:libcuda.so.1", include=tmp_path / "include")
    result = subprocess.run([example, tmp_path], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("53248 of 53248 outputs are right\n", "")
