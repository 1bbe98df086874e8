"""What the benchmarks refuse before they measure anything."""

import pytest

from benchmarks import fleet
from benchmarks.serving.database import empty_database, fill


def test_a_database_that_holds_results_is_refused(tmp_path):
    url = str(tmp_path / "gemmtune.db")
    with empty_database(url) as database:
        fill(database, 3)
    with pytest.raises(SystemExit, match="is not empty"), empty_database(url):
        pass


def test_an_unknown_scenario_is_refused_with_the_known_ones(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["fleet", "scalling"])
    with pytest.raises(SystemExit):
        fleet.main()
    assert "choose among scaling, gap" in capsys.readouterr().err
