"""A store that other programs use too, named in any of the ways that MLflow accepts."""

import re
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from robust_transfer import InputError
from robust_transfer.tracking.location import Location, how_to_see
from robust_transfer.tracking.store import Store
from small import command, small_file
from trouble import uri_of


@pytest.mark.parametrize("beat", ["1700000000", "2001-01-01T00:00:00Z", ""])
def test_another_programs_live_run_is_left_alone(store, tmp_path, beat):
    client = Store(uri_of(store)).client
    tags = {"heartbeat": beat, "host": "theirs", "format": "1"}
    theirs = client.create_run(client.create_experiment(tmp_path.name), tags=tags).info.run_id
    assert Store(uri_of(store)).get(theirs).info.status == "RUNNING"


def test_another_programs_deleted_experiment_keeps_its_name(store, tmp_path):
    opened = Store(uri_of(store))
    theirs = opened.client.create_experiment(tmp_path.name)
    opened.client.create_run(theirs)
    opened.client.delete_experiment(theirs)
    with pytest.raises(InputError, match="another program's runs"):
        opened.start(tmp_path.name, "ours", {})
    assert opened.client.get_experiment(theirs).name == tmp_path.name


def test_another_programs_database_gets_no_tables():
    with closing(sqlite3.connect("shop.db")) as connection:
        connection.execute("create table orders (price real)")
    before = Path("shop.db").read_bytes()
    with pytest.raises(InputError, match="another program's database"):
        Store("sqlite:///shop.db", create=False)
    assert Path("shop.db").read_bytes() == before


@pytest.mark.parametrize(
    ("uri", "file"),
    [
        ("file:./mlruns", "mlruns/mlflow.db"),
        ("file:my%20runs", "my runs/mlflow.db"),
        ("file:HERE/a", "a/mlflow.db"),
        ("file://HERE/a", "a/mlflow.db"),
        ("file://localhostHERE/a", "a/mlflow.db"),
        ("./databricks", "databricks/mlflow.db"),
        ("sqlite:///a.db?timeout=30", "a.db"),
        ("sqlite+pysqlite:///HERE/a.db", "a.db"),
    ],
)
def test_a_local_uri_names_the_file_that_it_says(tmp_path, uri, file):
    location = Location.of(uri.replace("HERE", str(tmp_path)))
    assert location.database == tmp_path / file
    assert location.uri.endswith("?timeout=30") == ("timeout" in uri)
    assert Location.of(location.uri) == location


@pytest.mark.parametrize("uri", ["databricks", "databricks-uc", "databricks://profile", "arn:a:b"])
def test_a_service_is_not_taken_for_a_folder(uri):
    location = Location.of(uri)
    assert (location.uri, location.database, location.is_server) == (uri, None, True)
    assert "127.0.0.1" not in how_to_see(location.link("1", "2"), uri)


@pytest.mark.parametrize("uri", ["sqlite://", "sqlite:///:memory:", "sqlite:a.db", "myhost:5000"])
def test_a_uri_that_names_no_store_is_refused(uri):
    with pytest.raises(InputError, match="Cannot use the store"):
        Store(uri)
    assert not list(Path().rglob("*.db"))


def test_runs_are_found_past_a_thousand_experiments(store):
    with closing(sqlite3.connect(Store(uri_of(store)).location.database)) as shared:
        Path("many.db").write_bytes(shared.serialize())
    opened = Store("sqlite:///many.db?timeout=30")
    first = opened.start("the oldest", "first", {"mark": "mine"})
    first.end("FINISHED")
    with closing(sqlite3.connect("many.db")) as connection, connection:
        connection.executemany(
            "insert into experiments (name, lifecycle_stage, creation_time) "
            "values (?, 'active', ?)",
            [(f"other {number}", 2**42 + number) for number in range(1100)],
        )
    last = opened.start("the newest", "last", {"mark": "mine"})
    last.end("FINISHED")
    assert "the oldest" in opened.experiments()
    assert [run.info.run_id for run in opened.tagged({"mark": "mine"})] == [last.id, first.id]


@pytest.mark.parametrize("words", [["run"], ["sweep", "seed=0,1"]])
def test_printed_commands_reach_a_store_that_is_not_the_default(
    capsys, monkeypatch, store, no_pictures, words
):
    served = []
    monkeypatch.setattr("robust_transfer.cli.commands.ui.check_port", lambda port: None)
    monkeypatch.setattr(
        "robust_transfer.cli.commands.ui.serve", lambda *given: served.append(given)
    )
    _, out, err = command(capsys, words[0], small_file(), store, *words[1:])
    hints = re.findall(r"robust-transfer ([^`)\n]*)", out + err)
    assert len(hints) == 1 + (words == ["run"])
    for hint in hints:
        assert command(capsys, *shlex.split(hint))[0] == 0
    assert served[0][0] == Location.of(uri_of(store)) and not Path("mlruns").exists()
