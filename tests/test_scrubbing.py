"""No secret of a URL reaches the log, and the rest of the message does."""

import pytest
import requests

from resilient_loader import DataLoader
from resilient_loader.scrubbing import scrub
from tests.support.faults import Indexed, run_script

SCRUBBED = {
    "https://me:SECRET@host/a": "https://host/a",
    "https://SECRET@host/a": "https://host/a",
    "s3://id:SECRET/SECRET@bucket/a": "s3://bucket/a",
    "postgresql://me:SECRET@SECRET@host:5432/db": "postgresql://host:5432/db",
    "ftp://me:SECRET?SECRET#SECRET@host/a": "ftp://host/a",
    f"https://me:{'SECRET' * 200}@host/a": "https://host/a",
    "invalid literal: 'https://me:SECRETSECRET": "invalid literal: 'https://...",
    "http://db:5432/a?SECRET": "http://db:5432/a",
    "https://host/my file.jpg?token=SECRET": "https://host/my file.jpg",
    "https://host/o'clock?token=SECRET": "https://host/o'clock",
    "https://host/a?mail=me@SECRET&token=SECRET": "https://host/a",
    "https://host/a?name=my file&token=SECRET": "https://host/a file",
    "https://host/a#access_token=SECRET failed": "https://host/a failed",
    "in header value: 'Bearer SECRET\\n' again": "in header value: '...' again",
    "Invalid header value b'SECRET\\n'": "Invalid header value '...'",
    "{'Authorization': 'Bearer SECRET.SECRET'}": "{'Authorization': 'Bearer ...'}",
    "/data/\x1b[2Ja\x07.jpg": "/data/\\x1b[2Ja\\x07.jpg",
    "Header part (['SECRET']) from ('Key', ['SECRET']) must be": "Header part ... must be",
    "url: /a?SECRET (Caused by a reset)": "url: /a (Caused by a reset)",
    "['https://a/b?x=SECRET', 'https://c/d?y=SECRET']": "['https://a/b', 'https://c/d']",
}


@pytest.mark.parametrize("text", SCRUBBED, ids=lambda text: text[:40])
def test_secret_is_taken_out(text):
    assert scrub(text) == SCRUBBED[text]


@pytest.mark.parametrize(
    "text", ["Is it a file? Ask me@example.org", "https://host.org:8080/icon@2x.png", "hf://datasets/a/b@main/c"]
)
def test_text_without_secrets_is_kept(text):
    assert scrub(text) == text


@pytest.mark.timeout(60)
@pytest.mark.parametrize("piece", ["/", "://a:", "?a", "@", "'", "/a ?", "header value '", "Bearer a"])
def test_a_huge_message_is_scrubbed_in_time(piece):
    assert "SECRET" not in scrub(piece * 100_000 + " https://host/a?key=SECRET")


def test_neither_an_index_nor_an_error_brings_a_secret_to_the_log(caplog):
    def fetch(url):
        if url:
            raise ValueError(f"cannot read {url}")
        return 0

    for url in SCRUBBED:
        list(DataLoader(Indexed(2, fetch), 2, sampler=[url, ""], on_error="skip"))
    assert caplog.text.count("cannot read") == len(SCRUBBED) and "SECRET" not in caplog.text


def test_a_token_with_its_files_newline_stays_out_of_the_log(caplog):
    def fetch(index):
        return index or requests.Request("GET", "http://127.0.0.1/", {"Authorization": "Token SECRET\n"}).prepare()

    assert len(list(DataLoader(Indexed(4, fetch), 2, on_error="skip"))) == 2
    assert "InvalidHeader" in caplog.text and "SECRET" not in caplog.text


def test_without_a_logging_set_up_a_line_says_whose_it_is(tmp_path):
    source = "import resilient_loader; list(resilient_loader.DataLoader([1, 2], 2, sampler=[0, 9], on_error='skip'))"
    assert run_script(tmp_path, source)[1].startswith("resilient_loader: ")
