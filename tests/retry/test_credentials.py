"""Credentials come from a loopback server that stands for a container's credentials service, or from arguments."""

import json
import os

import boto3
import pytest
from botocore.exceptions import CredentialRetrievalError, NoCredentialsError

from examples.s3_endpoint import Response
from resilient_loader import DataLoader, is_transient
from resilient_loader.testing import FaultProxy
from tests.support.faults import Faults, Indexed, reset
from tests.support.store import Store, payload

KEYS = {"AccessKeyId": "dummy", "SecretAccessKey": "dummy", "Token": "dummy", "Expiration": "2999-01-01T00:00:00Z"}


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", raising=False)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.RETRY_ATTEMPTS", 1)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)


@pytest.fixture
def service(monkeypatch):
    with Store({"keys": json.dumps(KEYS).encode()}) as service:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", service.object_url("keys"))
        yield service


def get(client, index):
    return client.get_object(Bucket="data", Key=str(index))["Body"].read()


def new_client(url, faults=lambda index: None, index=0):
    """It finds no keys when `faults` strikes, as when the instance's metadata service times out."""
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    try:
        faults(index)
    except ConnectionResetError:
        keys = {}
    return boto3.Session(**keys).client("s3", endpoint_url=url)


def test_a_throttled_credentials_service_is_retried_from_the_first_sample(service, store, monkeypatch):
    service.script("keys", Response(200), Response(429), Response(503))
    url = store.url()
    with FaultProxy(service.port) as proxy:
        proxy.fail_next("cut")
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", service.object_url("keys", proxy.port))
        dataset = Indexed(1, lambda index: get(boto3.Session().client("s3", endpoint_url=url), index))
        loader = DataLoader(dataset, None, num_workers=1)
        assert (list(loader), loader.stats.retries) == ([payload(0)], 3)


def test_a_service_that_denies_credentials_is_not_retried(service):
    service.script("keys", Response(403))
    with pytest.raises(CredentialRetrievalError) as caught:
        boto3.Session().get_credentials()
    assert not is_transient(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_job_that_never_had_credentials_is_told_at_once(store, workers):
    url, never = store.url(), Faults(None, dict.fromkeys(range(2), reset), None)
    dataset = Indexed(2, lambda index: get(new_client(url, never, index), index))
    loader = DataLoader(dataset, 2, num_workers=workers, on_error="skip", max_attempts=2)
    with pytest.raises(NoCredentialsError):
        list(loader)
    assert loader.stats.retries == 0


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "batch_size"), [(0, 1), (1, 1), (1, 2)])
def test_missing_credentials_are_retried_after_a_sample_and_in_later_epochs(store, workers, batch_size, tmp_path):
    url, faults = store.url(), Faults(tmp_path, {1: reset})
    dataset = Indexed(2, lambda index: get(new_client(url, faults, index), index))
    loader = DataLoader(dataset, batch_size, num_workers=workers)
    for faults.plan in ({1: reset}, {0: reset}):
        assert [sample for batch in loader for sample in batch] == [payload(0), payload(1)]
    assert loader.stats.retries == 2


@pytest.mark.slow
def test_a_client_that_a_worker_built_without_credentials_is_built_again(store, tmp_path):
    url, faults, clients = store.url(), Faults(tmp_path, {0: reset}), {}
    boto3.setup_default_session(aws_access_key_id="dummy", aws_secret_access_key="dummy")  # as a listing would have

    def fetch(index):
        if os.getpid() not in clients:
            clients[os.getpid()] = new_client(url, faults)
        return get(clients[os.getpid()], index)

    loader = DataLoader(Indexed(1, fetch), None, num_workers=1, backoff=0)
    assert list(loader) == [payload(0)] and loader.stats.retries
