"""The loader with real PostgreSQL and Redis servers."""

import contextlib
import functools
import random

import psycopg
import psycopg_pool
import pytest
import redis
import sqlalchemy.orm
from torch.utils.data import ConcatDataset, Dataset

from resilient_loader import DataLoader, per_worker
from tests.support.faults import notes, run, wait_for
from tests.support.store import payload

COUNT = 120
TRUTH = [payload(index, 64) for index in range(COUNT)]

each_socket = pytest.mark.parametrize("unix", [False, True], ids=["tcp", "unix"])


class Rows(Dataset):
    def __init__(self, client, read):
        self.client = client
        self.read = read

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.read(self.client, index)


def read_psycopg(connection, index):
    return connection.execute("SELECT body FROM samples WHERE id = %s", [index]).fetchone()[0]


def read_sqlalchemy(engine, index):
    with engine.connect() as connection:
        return connection.exec_driver_sql("SELECT body FROM samples WHERE id = %s", (index,)).scalar_one()


def read_psycopg_pool(pool, index):
    with pool.connection() as connection:
        return read_psycopg(connection, index)


def read_redis(client, index):
    return client.get(str(index))


def connect_psycopg(dsn):
    return psycopg.connect(dsn, autocommit=True)


@pytest.fixture
def open_pool():
    with contextlib.ExitStack() as pools:
        yield lambda dsn: pools.enter_context(psycopg_pool.ConnectionPool(dsn, min_size=2, timeout=3, open=True))


def connect_redis(url, **options):
    """With the client's own retries off, so that recovery is the loader's work."""
    return redis.Redis.from_url(url, retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0), **options)


@pytest.fixture
def postgres(postgres):
    with psycopg.connect(postgres.dsn()) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS samples (id int PRIMARY KEY, body bytea)")
        connection.cursor().executemany("INSERT INTO samples VALUES (%s, %s) ON CONFLICT DO NOTHING", enumerate(TRUTH))
    return postgres


@pytest.fixture
def redis_server(redis_server):
    with connect_redis(redis_server.url()) as client:
        client.mset({str(index): body for index, body in enumerate(TRUTH)})
    return redis_server


@pytest.fixture
def database(request, library, unix):
    """The server, a function that connects to it, and one that reads a sample."""
    if library == "redis":
        server = request.getfixturevalue("redis_server")
        return server, functools.partial(connect_redis, server.url(unix=unix)), read_redis
    server = request.getfixturevalue("postgres")
    if library == "psycopg":
        return server, functools.partial(connect_psycopg, server.dsn(unix=unix)), read_psycopg
    if library == "psycopg_pool":
        return server, functools.partial(request.getfixturevalue("open_pool"), server.dsn(unix=unix)), read_psycopg_pool
    return server, functools.partial(sqlalchemy.create_engine, server.sqlalchemy_url(unix=unix)), read_sqlalchemy


def load(dataset, num_workers=3, start_method="fork", **options):
    context = start_method if num_workers else None
    return DataLoader(
        dataset, batch_size=4, num_workers=num_workers, multiprocessing_context=context, collate_fn=list, **options
    )


def epoch(loader):
    return [sample for batch in loader for sample in batch]


def epoch_through_a_restart(server, dataset, num_workers):
    """Stop the server after the first batch, and start it only once the loader has had to retry."""
    loader = load(dataset, num_workers, on_event=lambda event: server.start())
    batches = iter(loader)
    samples = next(batches)
    server.stop()
    samples += epoch(batches)
    assert loader.stats.retries > 0 and not loader.stats.stalls  # If it is slow to start, the workers are replaced too.
    return samples


@each_socket
@pytest.mark.parametrize("library", ["sqlalchemy", "psycopg_pool", "redis"])
def test_inherited_pool_reconnects_by_itself(database):
    _, connect, read = database
    dataset = Rows(connect(), read)
    assert dataset[0] == TRUTH[0]
    assert epoch(load(dataset)) == TRUTH
    assert dataset[1] == TRUTH[1]


def test_reopened_psycopg_pool_leaves_the_datasets_random_draws_alone(postgres, open_pool):
    pool = open_pool(postgres.dsn())
    pool.wait()
    through_pool = Rows(pool, lambda pool, index: (read_psycopg_pool(pool, index), random.random()))
    assert run(load(through_pool)) == run(load(Rows(TRUTH, lambda rows, index: (rows[index], random.random()))))


@each_socket
def test_parents_pooled_session_outlives_the_workers(postgres, unix):
    def backend():
        with engine.connect() as connection:
            return connection.exec_driver_sql("SELECT pg_backend_pid()").scalar_one()

    engine = sqlalchemy.create_engine(postgres.sqlalchemy_url(unix=unix))
    parents = backend()
    workers = set(epoch(load(Rows(engine, lambda engine, index: backend()))))
    assert len(workers - {parents}) == len(workers) == 3
    assert backend() == parents


@each_socket
@pytest.mark.parametrize("library", ["psycopg", "sqlalchemy", "sqlalchemy.orm", "redis"])
def test_bare_inherited_connection_gives_right_rows_or_points_to_per_worker(database, library):
    _, connect, read = database
    if library.startswith("sqlalchemy"):
        connection = connect().connect() if library == "sqlalchemy" else sqlalchemy.orm.Session(connect())

        def read(connection, index):
            return connection.scalar(sqlalchemy.text("SELECT body FROM samples WHERE id = :id"), {"id": index})
    else:
        connection = connect(single_connection_client=True) if library == "redis" else connect()

    with contextlib.closing(connection):
        dataset = Rows(connection, read)
        assert dataset[0] == TRUTH[0]
        samples = []
        try:
            for batch in load(dataset, timeout=30):
                samples += batch
        except Exception as error:
            assert "per_worker" in notes(error)
            assert samples == TRUTH[: len(samples)]
        else:
            assert samples == TRUTH
        assert dataset[1] == TRUTH[1]


@each_socket
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("library", ["psycopg", "sqlalchemy", "redis"])
def test_per_worker_survives_a_restart_of_the_server(database, num_workers):
    server, connect, read = database
    dataset = Rows(per_worker(connect), read)
    assert dataset[0] == TRUTH[0]
    assert epoch_through_a_restart(server, dataset, num_workers) == TRUTH


@pytest.mark.slow
@pytest.mark.parametrize("unix", [False])
@pytest.mark.parametrize("library", ["sqlalchemy", "psycopg_pool", "redis"])
def test_pool_survives_a_restart_of_the_server(database):
    server, connect, read = database
    assert epoch_through_a_restart(server, Rows(connect(), read), 2) == TRUTH


@pytest.mark.slow
@pytest.mark.parametrize(("start_method", "unix"), [("spawn", False), ("forkserver", True)])
def test_pools_and_per_worker_connections_travel(postgres, redis_server, open_pool, start_method, unix):
    dsn = postgres.dsn(unix=unix)
    parts = [
        Rows(per_worker(lambda: connect_psycopg(dsn)), read_psycopg),
        Rows(sqlalchemy.create_engine(postgres.sqlalchemy_url(unix=unix)), read_sqlalchemy),
        Rows(open_pool(dsn), read_psycopg_pool),
        Rows(connect_redis(redis_server.url(unix=unix)), read_redis),
    ]
    assert [part[0] for part in parts] == [TRUTH[0]] * 4
    assert epoch(load(ConcatDataset(parts), 1, start_method)) == TRUTH * 4
    assert [part[1] for part in parts] == [TRUTH[1]] * 4


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_connections_of_fetch_threads_end_with_their_epoch(postgres):
    dsn = f"{postgres.dsn()}&application_name=fetcher"
    dataset = Rows(per_worker(lambda: connect_psycopg(dsn), per_thread=True), read_psycopg)
    assert epoch(load(dataset, 0, concurrency=4)) == TRUTH
    with connect_psycopg(postgres.dsn()) as observer:
        wait_for(
            lambda: not observer.execute("SELECT FROM pg_stat_activity WHERE application_name = 'fetcher'").rowcount
        )


def test_bare_connection_that_cannot_travel_is_named(postgres):
    with connect_psycopg(postgres.dsn()) as connection, pytest.raises(Exception, match=r"dataset\.client") as caught:
        epoch(load(Rows(connection, read_psycopg), 1, "spawn"))
    assert "per_worker" in notes(caught.value)


def test_wrong_password_is_raised_at_once(postgres):
    loader = load(Rows(per_worker(lambda: connect_psycopg(postgres.dsn(password="wrong"))), read_psycopg))
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        epoch(loader)
    assert loader.stats.retries == 0


def test_sql_error_is_raised_at_once_with_its_code(postgres):
    dataset = Rows(per_worker(lambda: connect_psycopg(postgres.dsn())), lambda link, index: link.execute("SELECT nope"))
    loader = load(dataset)
    with pytest.raises(psycopg.errors.UndefinedColumn) as caught:
        epoch(loader)
    assert caught.value.sqlstate == "42703"
    assert "index 0" in notes(caught.value)
    assert loader.stats.retries == 0
