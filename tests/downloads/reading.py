"""A stream that cannot be replayed, over each client and each way of reading a body."""

import asyncio
import functools
import http.client
import io
import random
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import requests
import urllib3
from torch.utils.data import IterableDataset

from examples.s3_endpoint import s3_client
from resilient_loader import DataLoader
from tests.support.faults import share

SHARDS, ROWS = 6, 100
FILES = {str(it): b"".join(b"%199d\n" % (it * ROWS + row) for row in range(ROWS)) for it in range(SHARDS)}


class Rows(IterableDataset):
    """Shuffled with no seed, so that no replay can stand in for a mend."""

    def __init__(self, read, url):
        self.read, self.url = read, url

    def __iter__(self):
        for shard in share(SHARDS):
            rows = b"".join(self.read(f"{self.url}/bucket/{shard}")).split()
            yield from map(int, random.SystemRandom().sample(rows, len(rows)))


def read_all(dataset, num_workers=0, **options):
    """Returns the stats of a loader that has given each row once."""
    loader = DataLoader(dataset, 10, num_workers=num_workers, collate_fn=list, **{"backoff": 0.001, **options})
    assert sorted(row for batch in loader for row in batch) == list(range(SHARDS * ROWS))
    return loader.stats


def pieces(read, size=999):
    return iter(functools.partial(read, size), b"")


def whole(url):
    return [urllib.request.urlopen(url).read()]


def lines(url):
    return urllib.request.urlopen(url)


def into_a_buffer(url):
    return io.BufferedReader(urllib.request.urlopen(url), 777)


def as_it_comes(url):
    response = urllib.request.urlopen(url)
    while response.peek():
        yield response.read1(999)


def by_http_client(url):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("GET", urlsplit(url).path)
    return pieces(connection.getresponse().read)


@functools.cache
def client(make):
    return make()


def by_requests(url):
    return client(requests.Session).get(url, stream=True).iter_content(999)


def by_urllib3(url):
    return [client(urllib3.PoolManager).request("GET", url, retries=False).data]


def by_boto3(url):
    endpoint, bucket, key = url.rsplit("/", 2)
    return s3_client(endpoint).get_object(Bucket=bucket, Key=key)["Body"].iter_chunks(999)


def by_httpx(library, url):
    with client(library.Client).stream("GET", url) as response:
        yield from response.iter_bytes(999)


def by_aiohttp(aiohttp, url):
    async def read():
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            head = await response.content.readexactly(5), response.content.read_nowait(5)
            return [*head, *[line async for line in response.content]]

    return asyncio.run(read())


def by_fsspec(url):
    import fsspec

    with fsspec.open(url, block_size=7000) as file:
        yield from pieces(file.read)


def on_a_thread(url):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(whole, url).result()


def _needing(name, read):
    return lambda: functools.partial(read, pytest.importorskip(name))


_PLAIN = whole, lines, into_a_buffer, as_it_comes, by_http_client, by_requests, by_urllib3, by_boto3, on_a_thread
CLIENTS = {
    **{read.__name__: functools.partial(lambda read: read, read) for read in _PLAIN},
    "httpx": _needing("httpx", by_httpx),
    "httpx2": _needing("httpx2", by_httpx),
    "aiohttp": _needing("aiohttp", by_aiohttp),
    "fsspec": lambda: pytest.importorskip("aiohttp") and by_fsspec,
}
