"""The store, against an in-memory model, under crashes and damage."""

import json
import os
import shutil
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import ROOT, assert_bowl, cli, surface_job

from landscape_service import JobError, RunError, open_landscape, run
from landscape_service.core.grid import Axis, Grid, levels
from landscape_service.core.space import Space
from landscape_service.store import lease
from landscape_service.store.location import Location
from landscape_service.store.metadata import Header, State
from landscape_service.store.ownership import leased
from landscape_service.store.store import Store
from landscape_service.store.writable import WritableStore
from landscape_service.sweeps.order import missing_cells


def header(*points):
    grid = Grid(tuple(Axis(0, 1, n) for n in points))
    space = Space("random", ["a", "b"][: len(points)], [0.0] * len(points))
    return Header(grid, space, ["a_loss", "b_loss"], ["a_loss"], {}, None, None, {})


def create(path, *points):
    return WritableStore.create(Location(path), lambda: None, header(*points), {}, State())


def truth(cells):
    return np.stack([np.where(cells % 7, cells * 0.5, np.nan), -cells * 1.0], axis=1)


def put(store, cells):
    for chunk, span in store.grid.runs(cells):
        store.put(chunk, [(cells[span], truth(cells[span]))])


class Crash(BaseException):
    pass


class StoreMachine(RuleBasedStateMachine):
    HEADER = header(300, 260)

    @initialize()
    def start(self):
        self.path = Path(tempfile.mkdtemp())
        self.location, self.grid = Location(self.path), self.HEADER.grid
        self.certain, self.possible = set(), set()

    def teardown(self):
        shutil.rmtree(self.path)

    @rule(seed=st.integers(0, 99), writes=st.none() | st.integers(0, 14))
    def run_until_a_crash(self, seed, writes):
        budget = iter(range(10**6 if writes is None else writes))

        def guard():
            if next(budget, None) is None:
                raise Crash

        drawn = np.random.default_rng(seed).integers(self.grid.shape, size=(6, 2))
        cells = np.unique(self.grid.cells(*np.vstack([drawn, [299, seed + 160]]).T))
        try:
            with leased(self.location):
                found = Store.find(self.location)
                store = (
                    WritableStore(found, guard)
                    if found
                    else WritableStore.create(self.location, guard, self.HEADER, {}, State())
                )
                for _, span in self.grid.runs(cells):
                    self.possible |= set(cells[span].tolist())
                    put(store, cells[span])
                    self.certain |= set(cells[span].tolist())
        except Crash:
            pass

    @precondition(lambda self: self.certain)
    @rule(
        pick=st.integers(0, 999),
        array=st.sampled_from(["a_loss", "b_loss", "evaluated"]),
        how=st.sampled_from(["flip", "cut", "empty", "remove"]),
    )
    def damage(self, pick, array, how):
        chunk = sorted(self.certain)[pick % len(self.certain)] // self.grid.chunk_size
        file = self.path / array / "c" / str(chunk // 2) / str(chunk % 2)
        data = bytearray(file.read_bytes())
        data[pick % len(data)] ^= 4 * (how == "flip")
        file.write_bytes({"cut": data[: len(data) // 2], "empty": b""}.get(how, data))
        if how == "remove":
            file.unlink()
        self.certain = {cell for cell in self.certain if cell // self.grid.chunk_size != chunk}
        self.possible = {cell for cell in self.possible if cell // self.grid.chunk_size != chunk}

    @invariant()
    def every_marked_cell_is_right_and_none_is_lost(self):
        if not Store.find(self.location):
            assert not self.certain
            return
        with warnings.catch_warnings(action="ignore"):
            found = open_landscape(self.path)
        mask = found.evaluated.values
        cells = self.grid.cells(*np.nonzero(mask))
        assert self.certain <= set(cells.tolist()) <= self.possible
        values = np.stack([found.a_loss.values[mask], found.b_loss.values[mask]], axis=1)
        np.testing.assert_array_equal(values, truth(cells))
        assert np.isnan(found.b_loss.values[~mask]).all()


TestStoreMachine = pytest.mark.heavy(StoreMachine.TestCase)
TestStoreMachine.settings = settings(max_examples=25, stateful_step_count=10)

shapes = st.tuples(st.integers(1, 700), st.integers(1, 700)) | st.tuples(st.integers(1, 200_000))


@settings(max_examples=20)
@given(shapes)
def test_an_exact_run_asks_for_each_missing_cell_once(shape):
    with tempfile.TemporaryDirectory() as path:
        store = create(path, *shape)
        grid = store.grid
        rows, columns = np.indices(grid.shape).reshape(2, -1)
        every = grid.cells(rows, columns)
        np.testing.assert_array_equal(grid.indices(every), (rows, columns))
        np.testing.assert_array_equal(
            grid.coordinates(every)[:, 0], np.linspace(0, 1, shape[0])[rows]
        )
        put(store, stored := np.sort(every[: len(every) // 2 : 3]))
        asked = np.concatenate([stored, *missing_cells(store)])
        np.testing.assert_array_equal(np.sort(asked), np.sort(every))


def test_the_first_percent_covers_the_whole_grid(tmp_path):
    store = create(tmp_path, 1000, 1100)
    first = np.concatenate(list(missing_cells(store)))[:11_000]
    nodes = next(nodes for nodes in levels((1000, 1100)) if len(nodes[0]) == 65)
    assert np.isin(store.grid.cells(*np.ix_(*nodes)), first).all()
    assert np.diff(nodes[0]).max() == 16


def test_a_large_store_is_read_lazily_and_rightly(tmp_path, monkeypatch):
    monkeypatch.setattr("landscape_service.store.reading._LOAD_AT_ONCE_BYTES", 0)
    store = create(tmp_path, 600, 300)
    put(store, np.sort(store.grid.cells(*np.ix_(np.arange(600), np.arange(300))), axis=None))
    ours, plain = open_landscape(tmp_path).b_loss, xr.open_zarr(tmp_path).b_loss
    for key in [
        (5, 7),
        (slice(None, None, -7), 299),
        ([599, 0, 256, 256], slice(250, 260)),
        slice(0, 0),
    ]:
        np.testing.assert_array_equal(ours[key], plain[key])


def test_values_are_synced_before_the_mask(tmp_path, monkeypatch):
    store, events = create(tmp_path, 3, 3), []
    put(store, np.array([0]))
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino))
    put(store, np.array([1]))
    files = [tmp_path / name / "c/0/0" for name in ("a_loss", "b_loss", "evaluated")]
    assert events == [path.stat().st_ino for file in files for path in (file, file.parent)]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "array", ["test_loss/c/0/0", "evaluated/c/0/0", "sweep/directions/c/1/0", "x/c/0"]
)
def test_damage_to_a_complete_store_is_repaired(folder, array):
    expected = run(folder.scripted(), inline=True)
    (folder.store / array).write_bytes((folder.store / array).read_bytes()[:-3])
    redone = array.startswith(("test_loss", "evaluated"))
    if redone:
        with pytest.warns(UserWarning, match="damaged"):
            assert not open_landscape(folder.store).evaluated.any()
    folder.forget_calls()
    run(folder.job, inline=True)
    xr.testing.assert_identical(xr.open_zarr(folder.store).load(), expected)
    assert len(folder.evaluations()) == 147 * redone


def test_only_a_damaged_chunk_is_redone(folder):
    run(folder.write(surface_job(x=300, y=300)), inline=True)
    (folder.store / "test_loss/c/1/1").unlink()
    assert "88,064 of 90,000 points are stored" in cli("run", folder.job, "--inline").stderr
    assert_bowl(folder.store)


def test_a_full_disk_loses_nothing_that_was_stored(folder, monkeypatch):
    def fill_up(descriptor, real=os.fsync):
        if (folder.store / "evaluated/c/0/0").exists():
            raise OSError(28, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        result = cli("run", folder.scripted(delay=0.02), "--inline")
    assert result.exit_code == 1
    assert "No space left" in result.stderr
    assert (stored := assert_bowl(folder.store, complete=False))
    folder.forget_calls()
    run(folder.scripted(), inline=True)
    assert_bowl(folder.store)
    assert stored.isdisjoint(folder.evaluations())
    assert not list(folder.store.rglob("*.partial"))


class TestLease:
    @pytest.fixture(autouse=True)
    def _quick(self, monkeypatch):
        monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.3)
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2.0)

    def test_a_second_driver_is_told_who_holds_it(self, folder):
        folder.run()
        with leased(Location(folder.store)):
            result = cli("run", folder.job, "--inline", "--overwrite")
        assert result.exit_code == 1
        assert f"process {os.getpid()} on" in result.stderr
        assert open_landscape(folder.store).evaluated.all()

    def test_a_holder_elsewhere_is_refused_while_it_beats_and_fenced_once_it_stops(
        self, tmp_path, monkeypatch
    ):
        location = Location(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(lease, "_machine", lambda: "elsewhere")
            other = lease.Lease(location)
        with pytest.raises(RunError, match="being written by"):
            lease.Lease(location)
        other._released.set()
        with leased(location) as check:
            check()
            with pytest.raises(RunError, match="taken over"):
                location.write("late", b"", other.check)
            other.release()
            check()
        assert not (tmp_path / "late").exists()

    @pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.heavy)])
    def test_of_several_rivals_one_wins(self, tmp_path, remote, request):
        address = f"s3://{request.getfixturevalue('s3').bucket}/a" if remote else tmp_path
        winners, start = [], threading.Barrier(4)

        def compete(location):
            start.wait()
            # The mock S3 server's conditional write is not atomic among its own threads.
            time.sleep(0.2 * remote * threads.index(threading.current_thread()))
            try:
                winners.append(lease.Lease(location))
            except RunError:
                return

        threads = [threading.Thread(target=compete, args=[Location(address)]) for _ in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert len(winners) == 1
        with pytest.raises(FileExistsError):
            Location(address).create(f"{lease.FOLDER}/00000001", b"")
        winners[0].release()


class TestFormatOne:
    """`format_1/out.zarr` was interrupted. Every later release must open and resume it."""

    @pytest.fixture
    def copy(self, tmp_path):
        return shutil.copytree(ROOT / "tests" / "format_1", tmp_path / "job")

    def test_it_opens_and_resumes(self, copy):
        before = open_landscape(copy / "out.zarr")
        assert 0 < before.evaluated.sum() < before.evaluated.size
        result = cli("resume", copy / "out.zarr", "--job-dir", copy, "--inline")
        assert f"Resuming: {int(before.evaluated.sum())} of 45" in result.stderr
        after = open_landscape(copy / "out.zarr")
        xr.testing.assert_equal(after.test_loss.where(before.evaluated), before.test_loss)
        inputs = np.array([-1.0, 0.5, 2.0])
        errors = after.x.values[:, None, None] * inputs + after.y.values[:, None] - (2 * inputs - 1)
        np.testing.assert_allclose(after.test_loss, (errors**2).mean(-1), rtol=1e-6)

    def test_a_newer_format_is_refused(self, copy):
        root = json.loads((copy / "out.zarr/zarr.json").read_text())
        root["attributes"] = {"landscape_format": 2}
        (copy / "out.zarr/zarr.json").write_text(json.dumps(root))
        with pytest.raises(JobError, match=r"format 2.*Upgrade"):
            open_landscape(copy / "out.zarr")
        assert cli("run", copy / "job.toml", "--inline", "--overwrite").exit_code == 2
