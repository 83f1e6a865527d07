import asyncio
import json
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from http.client import HTTPConnection

import pytest
from aiohttp.test_utils import TestClient, TestServer
from command_line import MTGRAPH, call
from rewriting import Rewriting
from small_models import LINES, saved_model

from mtgraph.model.stored import save_model
from mtgraph.serving import app
from mtgraph.translation.translator import Translator


@asynccontextmanager
async def serving(translator, **settings):
    """Yields a client, and a function that gives the status and the answer for some fields."""
    served = app.application(translator, ThreadPoolExecutor(1), **settings)
    async with TestClient(TestServer(served)) as client:

        async def post(**fields):
            response = await client.post("/translate", json=fields)
            return response.status, await response.json()

        yield client, post


def in_loop(test):
    def run(monkeypatch):
        asyncio.run(asyncio.wait_for(test(monkeypatch), 120))

    return run


class Held(Rewriting):
    """Stays in the line "hold" until it is let go, and fails on "fail"."""

    def __init__(self):
        super().__init__(self.shout)
        self.is_held, self.may_go = threading.Event(), threading.Event()

    def shout(self, line):
        if line == "hold":
            self.is_held.set()
            self.may_go.wait(100)
        return {"fail": None}.get(line, line).upper()


@in_loop
async def test_each_request_gets_what_translate_gives(_):
    translator = Translator(saved_model(context=64, beam=2))
    ((first, second),) = translator.translate_documents([LINES[:2]])
    alone = translator.translate(LINES)
    (termed,) = translator.translate(LINES[:1], glossary={"dog": "cats"})
    async with serving(translator) as (client, post):
        found = await asyncio.gather(
            post(q=LINES, source="en", target="de"),
            post(q="\n".join(LINES[:2]), source="auto", target="deu"),
            post(q=LINES[0], glossary={"dog": "cats"}),
            post(q=""),
            post(q=[]),
            *(post(q=line) for line in LINES),
        )
        texts = [answer["translatedText"] for _, answer in found]
        assert texts == [alone, f"{first}\n{second}", termed, "", [], *alone]
        assert "No term" not in str(found[2])
        _, swapped = await post(q=LINES[0], glossary={"Hund": "dog"})
        assert "swap its columns" in swapped["warnings"][-1]
        for way in "data", "params":
            response = await client.post("/translate", **{way: {"q": LINES[0], "source": "en"}})
            assert (await response.json())["translatedText"] == alone[0]
        assert await (await client.get("/languages")).json() == [
            {"code": "en", "name": "English", "targets": ["de"]},
            {"code": "de", "name": "German", "targets": []},
        ]
        page = await client.get("/")
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert not re.search("https?:|innerHTML", await page.text())


def test_the_details_say_what_each_sentence_read(tmp_path):
    async def sentences(translator, **settings):
        async with serving(translator, **settings) as (_, post):
            _, answer = await post(q="It rains.\n\nNo.\nA dog runs.", details=True)
        return answer["sentences"]

    translator = Translator(saved_model(context=64, beam=1))
    assert [own["earlier"] for own in asyncio.run(sentences(translator))] == [0, 0, 2, 3]
    assert not any(own["earlier"] for own in asyncio.run(sentences(translator, in_context=False)))
    (tmp_path / "tm.tsv").write_text("en\tde\nA dog runs fast.\tEin Hund.\n")
    (pair,) = asyncio.run(sentences(translator.with_memory(tmp_path / "tm.tsv")))[-1]["retrieved"][
        -1:
    ]
    assert (pair["origin"], pair["target"]) == ("memory", "Ein Hund.")


@in_loop
async def test_a_bad_request_is_refused_and_harms_no_other(_):
    bad = [
        ({}, 400, "as q"),
        ({"q": [1]}, 400, "as q"),
        ({"q": "\ud800"}, 400, "surrogate"),
        ({"q": "a", "format": "pdf"}, 400, "no format pdf"),
        ({"q": "a", "format": "srt"}, 400, "not valid SRT"),
        ({"q": "a", "target": "fr"}, 400, "no target language fr"),
        ({"q": "a", "glossary": "terms.tsv"}, 400, "JSON object"),
        ({"q": "a", "glossary": {"a": 1}}, 400, "as text"),
        ({"q": "a" * 100_001}, 413, "100,000"),
        ({"q": "a", "other": "a" * 2**20}, 413, "size"),
        ({"q": "fail"}, 500, "failed"),
    ]
    async with serving(Held()) as (client, post):
        good = post(q="<p>a &lt; b", format="html", source="en"), post(q="b")
        html, plain, *found = await asyncio.gather(*good, *(post(**own) for own, _, _ in bad))
        assert html == (200, {"translatedText": "<p>A &lt; B"})
        assert plain[1]["translatedText"] == "B"
        for (status, answer), (_, expected, words) in zip(found, bad, strict=True):
            assert status == expected and words in answer["error"]
        for body in "{", "[1]", "[" * 100_000, b"\xff":
            headers = {"Content-Type": "application/json"}
            assert (await client.post("/translate", data=body, headers=headers)).status == 400


@in_loop
async def test_an_upload_that_stalls_is_refused(monkeypatch):
    monkeypatch.setattr(app, "UPLOAD_SECONDS", 0.01)
    async with serving(Rewriting()) as (client, _):
        reader, writer = await asyncio.open_connection(client.host, client.port)
        writer.write(b"POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n")
        writer.write(b"Content-Type: application/json\r\n\r\n{")
        assert b" 408 " in await reader.readline()
        writer.close()


@in_loop
async def test_waiting_requests_share_a_batch_and_one_that_leaves_frees_its_place(monkeypatch):
    batchers, batcher, translator = [], app.Batcher, Held()
    monkeypatch.setattr(app, "Batcher", lambda *own: batchers.append(batcher(*own)) or batchers[0])
    monkeypatch.setattr(app, "MAX_WAITING", 3)
    async with serving(translator) as (_, post):

        async def until(count):
            while len(batchers[0].waiting) != count:
                await asyncio.sleep(0.001)

        tasks = {"hold": asyncio.create_task(post(q="hold"))}
        await asyncio.to_thread(translator.is_held.wait)
        for count, q in enumerate("abc", 1):
            tasks[q] = asyncio.create_task(post(q=q))
            await until(count)
        assert (await post(q="refused"))[0] == 429
        assert (await post(q="a", format="srt"))[0] == (await post(q="a", target="fr"))[0] == 400
        tasks.pop("b").cancel()
        await until(2)
        tasks["d"] = asyncio.create_task(post(q="d"))
        await until(3)
        translator.may_go.set()
        for q, task in tasks.items():
            assert (await task)[1]["translatedText"] == q.upper()
    assert translator.calls == [[["hold"]], [["a"], ["c"], ["d"]]]


@in_loop
async def test_a_key_is_checked_and_without_one_only_localhost_is_served(_):
    for key in "sécret", "":
        async with serving(Rewriting(), key=key) as (client, post):
            for given in None, "", "secret", "sécret":
                status, _ = await post(q="a", api_key=given)
                assert status == (200 if given == key or not key else 403)
            fields, headers = {"q": "a", "api_key": key}, {"Host": "site.example"}
            response = await client.post("/translate", json=fields, headers=headers)
            assert response.status == (200 if key else 403)


def test_an_open_address_without_a_key_and_a_taken_port_are_refused(capfd, monkeypatch):
    monkeypatch.delenv("MTGRAPH_API_KEY", raising=False)
    assert "needs a key" in call(capfd, "serve", "run", "--host", "0.0.0.0", expect=1).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in call(capfd, "serve", "r", "--port", taken.getsockname()[1], expect=1).err


@pytest.mark.slow
def test_term_finishes_what_was_accepted(tmp_path, monkeypatch):
    monkeypatch.delenv("MTGRAPH_API_KEY", raising=False)
    save_model(tmp_path, model := saved_model())
    command = [*MTGRAPH, "serve", tmp_path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://(\S+\d)", server.stderr.readline())[1]
            *waiting, last = (HTTPConnection(address, timeout=200) for _ in range(4))
            for connection in waiting:  # Too large to share a batch, so two wait.
                body = json.dumps({"q": LINES * 100})
                connection.request("POST", "/translate", body, {"Content-Type": "application/json"})
            for _ in range(3):  # By then the server has read the others.
                last.request("GET", "/languages")
                last.getresponse().read()
        finally:
            server.send_signal(signal.SIGTERM)
        expected = Translator(model).translate(LINES) * 100
        for connection in waiting:
            assert json.load(connection.getresponse())["translatedText"] == expected
        assert server.wait(200) == 0
