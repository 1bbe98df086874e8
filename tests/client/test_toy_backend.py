"""A backend of another package's, from its entry point through a race and the store to a lookup."""

import subprocess
import sys
from dataclasses import replace

import pytest

from gemmtune import Backend, Context, Estimate, InfeasibleSpec, LaunchSpec, Problem, Source
from gemmtune_kernels import backends
from gemmtune_kernels.problem.tuning import Environment, Outcome, TuneRequest
from gemmtune_kernels.search.search import tune
from gemmtune_kernels.search.shortlist import SEARCH_LIMITS
from gemmtune_server.store.results import record_result
from tests.kernels.search.scripted import ScriptedGpu
from tests.server.samples import eventually, roll_out, start_worker

PROBLEM = Problem(48, 1024, 2048)
ESTIMATED, SUGGESTED = (LaunchSpec("toy", 1, (("unroll", unroll),)) for unroll in (2, 4))


class Toy(Backend):
    name, version, layouts = "toy", 1, ("plain",)
    absence = None

    def missing(self):
        return self.absence

    def objections(self, problem, device):
        if problem.m % 2:
            yield "m is odd"

    def estimates(self, problem, device):
        return [Estimate(ESTIMATED, time_us=0.001)]  # Far too hopeful.

    def library(self):
        return "toy0.3"

    def suggestions(self, problem, ordinal):
        return [SUGGESTED]

    def load(self, spec, problem, ordinal):
        raise AssertionError("nothing is launched without a GPU")

    def is_loaded(self, spec, problem, ordinal):
        return True


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """Puts a package with the toy on this process's path. Call it to add more entry points."""
    folder = tmp_path / "site" / "toy-0.3.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Name: toy\nVersion: 0.3\n")
    monkeypatch.syspath_prepend(folder.parent)

    def install(*more):
        entries = ["[gemmtune.backends]", f"toy = {__name__}:Toy", *more]
        (folder / "entry_points.txt").write_text("\n".join(entries))
        backends.plugins.cache_clear()

    install()
    yield install
    backends.plugins.cache_clear()


@pytest.fixture
def gpu(install):
    """One on which the toy's suggestion is the fastest, and its estimated spec the next."""
    gpu = ScriptedGpu(PROBLEM)
    gpu.library += Toy().suggestions(PROBLEM, 0)
    gpu.times_us |= {SUGGESTED: 1.0, ESTIMATED: 2.0, **dict.fromkeys(gpu.library[:2], 99.0)}
    return gpu


@pytest.fixture
def result(gpu, server, connect):
    """Stored, and heard of by the service."""
    result = tune(gpu, TuneRequest(problem=PROBLEM))
    start_worker(server.database, gpu.environment)
    with server.database.write() as connection:
        record_result(connection, gpu.device_class, gpu.environment, result, worker_id="worker")
    watching = connect()
    eventually(lambda: watching.lookup(PROBLEM).source is Source.MEASURED)
    return result


def test_it_is_raced_stored_and_looked_up(gpu, result, connect):
    assert {ESTIMATED, SUGGESTED} <= set(gpu.races[0])
    client = connect()
    client.sync()
    answer = client.lookup(PROBLEM)
    assert (answer.spec, answer.source, answer.stale) == (SUGGESTED, Source.MEASURED, False)
    assert client.lookup(PROBLEM.with_m(46)).spec == SUGGESTED
    assert client.lookup(PROBLEM.with_m(47)).spec.family in backends.OWN_FAMILY_NAMES


WITHOUT_THE_PACKAGE = """
import sys, gemmtune
with gemmtune.Client(sys.argv[1], device="h100", cache_dir=False, timeout_s=60) as client:
    client.sync()
    answer = client.lookup(gemmtune.Problem(48, 1024, 2048))
    print(answer.spec, answer.source, sep="\\n")
"""


def test_a_client_without_the_package_takes_the_runner_up(result, server):
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, server.address]
    spec, source = subprocess.check_output(command, text=True).splitlines()
    runner_up = next(each.spec for each in result.runners_up if each.spec.family != "toy")
    assert (spec, source) == (str(runner_up), "measured")


def test_without_its_library_it_is_served_but_not_loaded(gpu, result, connect, monkeypatch):
    monkeypatch.setattr(Toy, "absence", "libtoy is not installed")
    client = connect()
    client.sync()
    assert client.lookup(PROBLEM).spec == SUGGESTED
    with pytest.raises(InfeasibleSpec, match="cannot use toy: libtoy is not installed"):
        backends.load(SUGGESTED, PROBLEM, 0)
    assert not backends.is_loaded(SUGGESTED, PROBLEM, 0)
    assert backends.compile_later(SUGGESTED, PROBLEM, gpu.device_class) is None


def without_toy(environment):
    others = tuple(pair for pair in environment.fingerprints if pair[0] != "toy")
    return Environment("without the toy", others)


def test_its_result_is_stale_but_served_once_the_workers_lack_it(gpu, result, server, connect):
    roll_out(server.database, without_toy(gpu.environment))
    client = connect()
    eventually(lambda: client.lookup(PROBLEM).stale)
    assert client.lookup(PROBLEM).spec == SUGGESTED


def test_a_worker_that_lacks_it_races_the_rest(gpu):
    gpu.environment = without_toy(gpu.environment)
    tune(gpu, TuneRequest(problem=PROBLEM, incumbent=SUGGESTED))
    assert "toy" not in {spec.family for spec, _ in gpu.checks}
    with pytest.raises(InfeasibleSpec, match="this worker lacks toy"):
        tune(gpu, TuneRequest(problem=PROBLEM, families=("toy",)))


def test_a_runner_up_is_ours_even_if_only_the_toy_may_win(gpu):
    own = [spec for spec in gpu.ranked if spec.family != "toy"]
    gpu.outcomes = {(spec, None): Outcome.WRONG for spec in own[:-1]}
    gpu.times_us[own[-1]] = 0.5
    result = tune(gpu, TuneRequest(problem=PROBLEM, families=("toy",)))
    assert (result.spec, result.runners_up[0].spec) == (SUGGESTED, own[-1])


def test_its_estimate_neither_crowds_out_our_kernels_nor_serves_untuned(gpu):
    tune(gpu, TuneRequest(problem=PROBLEM))
    assert len(gpu.races[0]) > SEARCH_LIMITS["default"].first_heat
    context = Context("h100", PROBLEM)
    assert context.candidates()[0].spec == ESTIMATED
    assert context.estimate().family != "toy"


@pytest.mark.parametrize(
    ("name", "target", "cause"),
    [
        ("absent", "no_such_module:Backend", "No module named 'no_such_module'"),
        ("number", "builtins:int", "not a subclass of Backend"),
        ("alias", f"{__name__}:Toy", "calls itself toy"),
    ],
)
def test_a_broken_entry_point_is_named_and_harms_no_other(install, caplog, name, target, cause):
    install(f"{name} = {target}")
    assert backends.family_names()[-1] == "toy"
    assert f"the backend {name} ({target}) is broken" in caplog.text
    with pytest.raises(InfeasibleSpec, match=cause):
        backends.backend_of(replace(SUGGESTED, family=name))


def test_an_entry_point_cannot_replace_one_of_ours(install, caplog):
    install(f"portable = {__name__}:Toy")
    assert backends.family_names().count("portable") == 1
    assert "another backend has that name" in caplog.text
