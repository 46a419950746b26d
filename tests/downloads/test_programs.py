"""A program whose output a stream reads is run again if it breaks off."""

import io
import shutil
import subprocess
import sys
import tarfile

import pytest
import webdataset

from resilient_loader import DataLoader
from resilient_loader.errors import ReplayError
from tests.downloads.reading import FILES, ROWS, SHARDS, Rows, read_all
from tests.support.file_server import FileServer, cut, hang_up, silent_after, status, stay_silent

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


def tar_of(shard):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for row in range(shard * ROWS, (shard + 1) * ROWS):
            member = tarfile.TarInfo(f"{row}.cls")
            member.size = len(body := b"%d" % row)
            archive.addfile(member, io.BytesIO(body))
    return file.getvalue()


TARS = {str(shard): tar_of(shard) for shard in range(SHARDS)}


def pipeline(urls, **options):
    return webdataset.WebDataset(urls, shardshuffle=False, **options).shuffle(50).map(lambda it: int(it["cls"]))


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["{}", "pipe:curl -fs {}", "pipe:curl -fs {} || exit 1"])
@pytest.mark.parametrize("handler", [webdataset.reraise_exception, webdataset.warn_and_continue])
def test_webdataset_loses_nothing(pattern, handler):
    plan = {"0": [cut(30_000), cut(70_000)], "3": [hang_up, cut(0)], "4": [status(503)] * 3}
    with FileServer(TARS, plan) as server:
        assert read_all(pipeline(pattern.format(server.url + "/{0..5}"), handler=handler), 2).restarts == 0


def test_a_silent_curl_is_replaced(monkeypatch):
    monkeypatch.setattr("resilient_loader.options.AUTO_SECONDS", 3.0)
    with FileServer(TARS, {"0": [stay_silent], "2": [silent_after(30_000)]}) as server:
        assert read_all(pipeline(server.url + "/{0..5}")).retries >= 2


def test_a_missing_shard_is_reported_by_webdataset():
    with FileServer({}) as server, pytest.raises(OSError, match="exit 22"):
        read_all(pipeline(server.url + "/{0..5}"))
    assert server.requests["0"] <= 2


def by_popen(url):
    with subprocess.Popen(["curl", "-fs", url], stdout=subprocess.PIPE, text=True) as process:
        yield from map(str.encode, process.stdout)
    assert process.returncode == 0


def by_communicate(url):
    return [subprocess.check_output(["curl", "-fs", url])]


def with_two_pipes(url):
    return [subprocess.run(["curl", "-fs", url], capture_output=True).stdout]


@pytest.mark.parametrize("read", [by_popen, by_communicate, with_two_pipes])
def test_a_datasets_own_program_is_run_again(read):
    with FileServer(FILES, {"1": [cut(3000), cut(9000)]}) as server:
        assert read_all(Rows(read, server.url)).retries == 2


def printing(tmp_path, source, **options):
    def read(url):
        command = [sys.executable, "-Sc", f"open({str(tmp_path / 'runs')!r}, 'a').write('x'); {source}"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
        yield process.stdout.read()
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, "the program")

    return Rows(read, "")


@pytest.mark.parametrize(
    ("source", "options", "runs"),
    [
        pytest.param("print(1); raise SystemExit(3)", {}, 2, id="fails at the same place"),
        pytest.param("import os; print(os.getpid()); raise SystemExit(3)", {}, 2, id="gives other bytes"),
        pytest.param("raise SystemExit(3)", {}, 1, id="has given nothing"),
        pytest.param("print(1); raise SystemExit(3)", {"stdin": subprocess.PIPE}, 1, id="has a pipe for input"),
    ],
)
def test_a_program_that_cannot_be_mended_gives_its_own_error(source, options, runs, tmp_path):
    with pytest.raises(subprocess.CalledProcessError, match="status 3"):
        read_all(printing(tmp_path, source, **options))
    assert (tmp_path / "runs").read_text() == "x" * runs


def test_a_program_whose_second_run_takes_another_item_is_an_error(tmp_path):
    def claim(index):
        script = "echo >>taken; wc -l <taken; [ $(wc -l <taken) != 3 ]"
        return int(subprocess.run(script, shell=True, cwd=tmp_path, stdout=subprocess.PIPE).stdout)

    class Claims(Rows):
        def __iter__(self):
            return map(claim, range(5))

    with pytest.raises(ReplayError):
        list(DataLoader(Claims(None, ""), None, backoff=0.001))


def test_a_program_that_the_dataset_has_stopped_stays_stopped():
    class Head(Rows):
        def __iter__(self):
            script = "trap 'exit 255' TERM; echo 1; for i in $(seq 100); do sleep 0.01; done; echo 2"
            with subprocess.Popen(script, shell=True, stdout=subprocess.PIPE) as process:
                yield process.stdout.readline()
                process.terminate()
                yield from process.stdout

    assert list(DataLoader(Head(None, ""), None)) == [b"1\n"]
