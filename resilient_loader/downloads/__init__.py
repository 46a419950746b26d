"""Rung 1: mend a broken download beneath the dataset. All hooks into HTTP clients are here.

download     how one download is asked for again, and continued where it broke
mender       which downloads are a fetcher's, what is known of each host, and the retries
requests     what a fetcher's requests have shown: a queue behind a GET, or a side effect
seams        the patches that hand each client's downloads to `download`:
  http_client  urllib, urllib3, requests, boto3, and all else that stands on `http.client`
  httpx        httpx and httpx2
  aiohttp      aiohttp, and so the files of fsspec, s3fs and gcsfs
  programs     a program whose output a stream reads
"""
