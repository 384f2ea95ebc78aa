import hashlib
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from peft_tcl.dialogue import load_out_of_scope, load_stream
from peft_tcl.dialogue.corpora import files, multiwoz, sgd, taskmaster


@pytest.fixture
def requested(corpora, monkeypatch):
    """Serves a small CLINC150 on this machine in place of the official one, and lists the paths asked for."""
    paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            paths.append(self.path)

    corpora.clinc150("data")
    contents = {f"data/{path.name}": path.read_bytes() for path in sorted((corpora.root / "data").iterdir())}
    hashes = {name: hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest() for name, data in contents.items()}
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=corpora.root)) as server:
        table = {"clinc150": {"url": f"http://127.0.0.1:{server.server_port}/", "files": hashes}}
        monkeypatch.setattr(files, "download_table", lambda: table)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield paths
        server.shutdown()


def test_a_corpus_is_downloaded_once(requested):
    assert load_stream("clinc150")["banking"]["test"][0]["prompt"] == "lost my pin"
    assert load_out_of_scope() == ["paint my fence"]
    assert requested == ["/data/data_full.json", "/data/domains.json"]


def test_a_damaged_copy_is_fetched_again(requested, cache):
    load_stream("clinc150")
    next(cache.rglob("domains.json")).write_text("{}")
    assert list(load_stream("clinc150")) == ["banking", "travel"]
    assert requested[2:] == ["/data/domains.json"]


def test_a_file_with_the_wrong_hash_is_refused_and_not_kept(requested, corpora, cache):
    corpora.write("data/domains.json", {})
    with pytest.raises(OSError, match=r"domains\.json: its git blob hash is \w{40}, expected \w{40}"):
        load_stream("clinc150")
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["data_full.json"]


def test_a_failed_download_says_what_to_do_and_resumes(requested, corpora):
    (corpora.root / "data" / "domains.json").unlink()
    with pytest.raises(OSError, match=r"Could not download .*domains\.json: 404.*data_dir"):
        load_stream("clinc150")
    corpora.clinc150("data")
    assert list(load_stream("clinc150")) == ["banking", "travel"]
    assert requested.count("/data/data_full.json") == 1


def test_the_shipped_table_pins_commits():
    for corpus in ("sgd", "taskmaster", "multiwoz", "clinc150"):
        assert re.fullmatch(r"https://.+/[0-9a-f]{40}/", files.download_table()[corpus]["url"])
        assert all(re.fullmatch("[0-9a-f]{40}", digest) for digest in files.official_files(corpus).values())


@pytest.mark.parametrize(("corpus", "reader"), [("sgd", sgd), ("taskmaster", taskmaster), ("multiwoz", multiwoz)])
def test_a_reader_finds_exactly_the_files_that_a_download_brings(corpora, corpus, reader):
    paths = {name: corpora.write(name, []) for name in files.official_files(corpus)}
    assert reader.find(corpora.root) == files.Files(paths, missing=())
