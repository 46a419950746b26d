"""Real storage clients, and a server for all of them on which an object's name says how it fails.

Each client has a loopback endpoint, no credentials, and its own retries off where it has a switch for them. Building
one gives a function from an object's name to its content.
"""

import functools
import io
import json
import os
import re
import threading
from collections import Counter
from dataclasses import replace
from urllib.parse import urlsplit

import numpy as np

from examples.s3_endpoint import Response, S3Endpoint, error_response
from tests.support.store import payload

# Left to themselves, Google's clients would look for a metadata server and ask a real service for the bucket's type.
os.environ.update(NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")

SIDE = 256
SIZE = SIDE * SIDE
CODES = {
    400: "InvalidArgument",
    401: "Unauthorized",
    403: "AccessDenied",
    404: "NoSuchKey",
    429: "TooManyRequests",
    500: "InternalError",
    502: "ServiceUnavailable",
    503: "SlowDown",
}


def name(index, fault="none", times=1_000_000, kind="bin"):
    """The first `times` requests for this object meet `fault`: "drop", "cut" or a status.

    A cut, and a fault whose name begins with "get", spares the requests for its size.
    """
    return f"sample{index}-{fault}-{times}.{kind}"


@functools.cache
def encoded(index, kind):
    """A file from which its client decodes `payload(index, SIZE)`."""
    data = payload(index, SIZE)
    if kind == "tif":
        from PIL import Image

        Image.frombytes("L", (SIDE, SIDE), data).save(file := io.BytesIO(), "TIFF")
        return file.getvalue()
    if kind == "parquet":
        from pyarrow import parquet, table

        parquet.write_table(table({"content": [data]}), file := io.BytesIO())
        return file.getvalue()
    if kind == "mkv":
        import av

        with av.open(file := io.BytesIO(), "w", format="matroska") as video:
            stream = video.add_stream("ffv1", width=SIDE // 4, height=SIDE // 4, pix_fmt="gray")
            for frame in np.frombuffer(data, np.uint8).reshape(-1, SIDE // 4, SIDE // 4):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
            video.mux(stream.encode())
        return file.getvalue()
    return data


class Server(S3Endpoint):
    """Speaks enough of S3, Google's JSON API and Azure's for a download."""

    def __init__(self, **options):
        super().__init__({}, **options)
        self.requests, self._lock = Counter(), threading.Lock()

    def respond(self, request):
        if not (match := re.search(r"sample(\d+)-(\w+)-(\d+)\.(\w+)$", request.key)):
            return error_response(404, "NoSuchKey")
        index, fault, times, kind = match.groups()
        data = encoded(int(index), kind)
        wants_metadata = request.bucket == "storage" and request.query.get("alt") != "media"
        has_content = request.method == "GET" and not wants_metadata
        is_spared = not has_content and fault.startswith(("cut", "get"))
        with self._lock:
            self.requests[match[0]] += not is_spared
            fault = "none" if is_spared or self.requests[match[0]] > int(times) else fault.removeprefix("get")
        if fault == "drop":
            raise ConnectionResetError
        if fault.isdigit():
            return error_response(int(fault), CODES[int(fault)], {"Content-Type": "application/xml"})
        if wants_metadata:
            return Response(200, json.dumps({"name": match[0], "bucket": "data", "size": len(data)}).encode())
        response = self._get(data, request.range or ("bytes=0-" if request.bucket == "account" else ""))
        headers = {**response.headers, "Content-Length": str(len(response.body)), "x-ms-blob-type": "BlockBlob"}
        if fault == "cut":
            return Response(
                response.status, response.body[: len(response.body) // 2], headers | {"Connection": "close"}
            )
        return replace(response, headers=headers)


def gcs(url):
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import storage

    bucket = storage.Client("project", AnonymousCredentials(), client_options={"api_endpoint": url}).bucket("data")
    return lambda key: bucket.blob(key).download_as_bytes(retry=None, checksum=None)


def gcs_out_of_retries(url):
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import storage

    bucket = storage.Client("project", AnonymousCredentials(), client_options={"api_endpoint": url}).bucket("data")
    retry = storage.retry.DEFAULT_RETRY.with_timeout(0)
    return lambda key: bucket.blob(key).download_as_bytes(retry=retry, checksum=None)


def gcsfs(url):
    from gcsfs import GCSFileSystem, retry

    class OneTry(GCSFileSystem):
        _request = retry.retry_request(GCSFileSystem._request.__wrapped__, retries=1)

    files = OneTry(project="project", token="anon", endpoint_url=url, skip_instance_cache=True)
    return lambda key: files.cat_file(f"data/{key}")


def azure(url):
    from azure.storage.blob import ContainerClient

    container = ContainerClient(f"{url}/account", "data", retry_total=0)
    return lambda key: container.download_blob(key).readall()


def pyarrow(url):
    from pyarrow import fs

    once = fs.AwsStandardS3RetryStrategy(1)
    files = fs.S3FileSystem(endpoint_override=url, anonymous=True, region="us-east-1", retry_strategy=once)
    return lambda key: files.open_input_file(f"data/{key}").read()


def obstore(url):
    from obstore.store import S3Store

    options = {"skip_signature": True, "client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
    store = S3Store("data", endpoint=url, region="us-east-1", **options)
    return lambda key: bytes(store.get(key).bytes())


def tensorstore(url):
    import tensorstore

    context = {"http_request_retries": {"max_retries": 1, "initial_delay": "1ms"}}
    store = tensorstore.KvStore.open({"driver": "http", "base_url": f"{url}/data/", "context": context}).result()
    return store.__getitem__


def tensorstore_s3(url):
    import tensorstore

    context = {"s3_request_retries": {"max_retries": 1, "initial_delay": "1ms"}}
    spec = {"driver": "s3", "bucket": "data", "endpoint": url, "aws_region": "us-east-1", "context": context}
    return tensorstore.KvStore.open({**spec, "aws_credentials": {"type": "anonymous"}}).result().__getitem__


def pycurl(url):
    from pycurl import Curl

    curl = Curl()
    curl.setopt(curl.FAILONERROR, 1)
    return lambda key: curl.setopt(curl.URL, f"{url}/data/{key}") or curl.perform_rb()


def rasterio(url):
    import rasterio

    def get(key):
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"), rasterio.open(f"{url}/data/{key}") as image:
            return image.read().tobytes()

    return get


def pyav(url):
    import av

    def get(key):
        with av.open(f"{url}/data/{key}") as video:
            return b"".join(frame.to_ndarray().tobytes() for frame in video.decode(video=0))

    return get


def minio(url):
    import urllib3
    from minio import Minio

    pool, address = urllib3.PoolManager(retries=False), urlsplit(url)
    client = Minio(address.netloc, secure=address.scheme == "https", region="us-east-1", http_client=pool)
    return lambda key: client.get_object(bucket_name="data", object_name=key).read()


def s3fs(url):
    from s3fs import S3FileSystem

    once = {"retries": {"total_max_attempts": 1}}
    files = S3FileSystem(anon=True, endpoint_url=url, config_kwargs=once, skip_instance_cache=True)
    files.retries = 1
    return lambda key: files.cat_file(f"data/{key}")


def s3torchconnector(url):
    from s3torchconnector import S3ClientConfig, S3MapDataset

    config = S3ClientConfig(unsigned=True, force_path_style=True, max_attempts=1)
    options = {"region": "us-east-1", "endpoint": url, "s3client_config": config}
    return lambda key: S3MapDataset.from_objects(f"s3://data/{key}", **options)[0].read()


CLIENTS = [
    gcs,
    gcs_out_of_retries,
    gcsfs,
    azure,
    pyarrow,
    obstore,
    tensorstore,
    tensorstore_s3,
    pycurl,
    rasterio,
    pyav,
    minio,
    s3fs,
    s3torchconnector,
]
KINDS = {rasterio: "tif", pyav: "mkv"}
