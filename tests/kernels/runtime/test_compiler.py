import os
import subprocess
import sys
from pathlib import Path

import pytest

from gemmtune_kernels.check_variants import check
from gemmtune_kernels.runtime import nvrtc, sources
from gemmtune_kernels.runtime.compiler import compile_kernel, compile_later
from gemmtune_kernels.values.errors import CompileError
from gemmtune_kernels.values.plan import KernelSource

pytest.importorskip("cuda.bindings", reason="needs a CUDA extra")

PROBES = str(Path(__file__).with_name("probes.cu"))


def probe(**defines):
    return KernelSource(PROBES, "report", tuple(defines.items()))


@pytest.fixture(autouse=True)
def cubins(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("GEMMTUNE_SPIN_LIMIT", raising=False)
    monkeypatch.delenv("GEMMTUNE_LINE_INFO", raising=False)
    return tmp_path / "cubins"


def test_a_cubin_comes_with_its_report():
    cubin = compile_kernel(probe(), 90)
    assert cubin.image.startswith(b"\x7fELF")
    assert "sm_90a" in cubin.log
    assert cubin.registers > 0
    assert cubin.flaws == []


def test_a_child_compiles_what_this_process_would(cubins):
    from_child = compile_later(probe(VALUE=1), 80).result()
    next(cubins.iterdir()).unlink()
    assert compile_kernel(probe(VALUE=1), 80).image == from_child.image


def test_a_child_serves_many_programs_and_is_replaced_if_it_dies():
    child, empty = nvrtc.ChildCompiler(), nvrtc.Program([("empty.cu", "")], ["-arch=sm_80"])
    cubin, process = child.compile(empty), child._child
    with pytest.raises(nvrtc.Refusal, match="oops"):
        child.compile(empty._replace(files=[("broken.cu", "#error oops")]))
    assert child.compile(empty).image == cubin.image
    assert child._child is process

    process.kill()
    with pytest.raises(CompileError, match="ended with status -9"):
        child.compile(empty)
    assert child.compile(empty).image == cubin.image
    process = child._child
    child.end()
    assert process.returncode is not None


def test_a_child_may_write_more_to_stderr_than_a_pipe_holds(monkeypatch):
    monkeypatch.setenv("PYTHONVERBOSE", "2")
    child = nvrtc.ChildCompiler()
    assert child.compile(nvrtc.Program([("empty.cu", "")], ["-arch=sm_80"])).image
    assert len(child.end()) > 1 << 16


def test_a_cached_cubin_is_not_compiled_again(monkeypatch):
    first = compile_kernel(probe(), 90)
    monkeypatch.setattr(nvrtc, "compile_here", None)
    assert compile_kernel(probe(), 90) == first
    assert compile_later(probe(), 90).done()


def test_all_that_changes_a_cubin_changes_its_key(cubins, monkeypatch):
    compile_kernel(probe(), 90)
    compile_kernel(probe(), 80)
    compile_kernel(probe(VALUE=1), 90)
    for variable in ("GEMMTUNE_SPIN_LIMIT", "GEMMTUNE_LINE_INFO"):
        monkeypatch.setenv(variable, "1")
        compile_kernel(probe(), 90)
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    compile_kernel(probe(), 90)
    assert len(list(cubins.iterdir())) == 6


def test_an_edited_header_is_compiled_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CUDA_FOLDER", tmp_path)
    (tmp_path / "main.cu").write_text('#include "outer.cuh"\n__global__ void k(int* p) { *p = N; }')
    (tmp_path / "outer.cuh").write_text('#include "inner.cuh"')
    images = set()
    for value in (1, 2):
        (tmp_path / "inner.cuh").write_text(f"#define N {value}")
        sources.read_with_headers.cache_clear()
        images.add(compile_kernel(KernelSource("main.cu", "k"), 80).image)
    assert len(images) == 2


def test_a_truncated_entry_is_replaced(cubins):
    whole = compile_kernel(probe(), 90)
    (entry,) = cubins.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compile_kernel(probe(), 90).image == whole.image
    assert entry.read_bytes().endswith(whole.image)


def test_a_cache_that_cannot_be_written_costs_one_warning(cubins, caplog):
    cubins.write_text("a file where the folder should be")
    assert compile_kernel(probe(), 90).image
    assert compile_kernel(probe(VALUE=1), 90).image
    assert caplog.text.count("cannot cache kernels") == 1


def test_processes_that_race_leave_one_whole_entry(cubins):
    script = (
        "import sys; from gemmtune_kernels.runtime.compiler import KernelSource, compile_kernel;"
        f"sys.stdout.buffer.write(compile_kernel(KernelSource({PROBES!r}, 'report'), 90).image)"
    )
    racers = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=os.environ)
        for _ in range(3)
    ]
    assert {racer.communicate()[0] for racer in racers} == {compile_kernel(probe(), 90).image}
    assert len(list(cubins.iterdir())) == 1


def test_a_long_queue_does_not_hold_up_the_exit(cubins):
    script = (
        "from gemmtune_kernels.runtime.compiler import KernelSource, compile_later\n"
        f"for i in range(200): compile_later(KernelSource({PROBES!r}, '', (('VALUE', i),)), 90)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list(cubins.glob("*"))) < 200


@pytest.mark.parametrize("build", [compile_kernel, lambda *given: compile_later(*given).result()])
def test_a_refusal_carries_the_log_and_is_remembered(tmp_path, monkeypatch, build):
    (tmp_path / "broken.cu").write_text("__global__ void k() { undeclared(); }")
    for attempt in (build, compile_kernel):
        with pytest.raises(CompileError, match=r'broken\.cu.*"undeclared" is undefined'):
            attempt(KernelSource(str(tmp_path / "broken.cu"), "k"), 90)
        monkeypatch.setattr(nvrtc, "compile_here", None)


def test_the_check_of_variants_finds_spills_and_c75_warnings():
    spill, budget = check([(probe(), 90), (probe(SPILL=1), 90), (probe(IGNORED_BUDGET=1), 90)])
    assert "bytes of registers spill" in spill
    assert "C7508" in budget
