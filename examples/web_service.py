"""Serve a saved detector on this machine's loopback address.

    python examples/web_service.py runs/nightly/detector 8000
    curl http://127.0.0.1:8000/score --json '{"texts": ["Where is my parcel?"]}'

It asks for no password, so put it behind a proxy that does before you let other machines in.
"""

import asyncio
import sys

from aiohttp import web

import raybatch


def application(detector: raybatch.Detector) -> web.Application:
    async def score(request: web.Request) -> web.Response:
        try:
            texts = (await request.json())["texts"]
        except (ValueError, KeyError, TypeError):
            texts = None
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise web.HTTPBadRequest(text='Send {"texts": ["a text", ...]}.')
        scores = await asyncio.to_thread(detector.score, texts)  # so that the server stays free
        return web.json_response(scores.select(["flagged", "p_value", "error"]).to_pylist())

    detector.score(["Hello."])  # loads the model before the first request
    app = web.Application()
    app.router.add_post("/score", score)
    return app


if __name__ == "__main__":
    folder, port = sys.argv[1:]
    web.run_app(application(raybatch.Detector.load(folder)), host="127.0.0.1", port=int(port))
