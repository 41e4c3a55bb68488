"""A prefill process hands paged key-value caches to a decode process.

Each request's pages, in all 32 layers, cross as one transfer. Its notification tells the prefill
process that those pages are free again. Set ROWLANE_HOST to let the ticket reach another host.
"""

import multiprocessing
import time

import numpy as np

import rowlane as rl

LAYERS = [f"layer {number}" for number in range(32)]
PAGES, TOKENS_A_PAGE = 128, 16
PAGE = (2, TOKENS_A_PAGE, 4, 64)  # keys and values, tokens, heads, and a head's width
PROMPT_TOKENS = {"first": 600, "second": 90, "third": 1000}


def attention_state(request: str, layer: int, pages: int) -> np.ndarray:
    """Stands in for a model: both sides can compute it, so the decoder can check what it got."""
    rng = np.random.default_rng([PROMPT_TOKENS[request], layer])
    return rng.integers(0x7C00, size=(pages, *PAGE), dtype=np.uint16).view(np.float16)


def prefill(pipe) -> None:
    with rl.Agent() as agent:
        cache = [agent.empty(name, (PAGES, *PAGE), "float16") for name in LAYERS]
        pipe.send(agent.ticket())
        free, lent = np.random.default_rng(0).permutation(PAGES).tolist(), {}
        for request, tokens in PROMPT_TOKENS.items():
            lent[request] = pages = [free.pop() for _ in range(-(-tokens // TOKENS_A_PAGE))]
            for layer, table in enumerate(cache):
                table[pages] = attention_state(request, layer, len(pages))
            pipe.send((request, pages))
        while lent:
            if not (notifications := agent.notifications(timeout=60)):
                raise TimeoutError("the decode process has stopped fetching")
            for request in map(bytes.decode, notifications):
                print(f"prefill: freed {len(lent[request])} pages of the {request} request")
                free += lent.pop(request)


def decode(pipe) -> None:
    cache = [np.zeros((PAGES, *PAGE), np.float16) for _ in LAYERS]
    free = np.random.default_rng(1).permutation(PAGES).tolist()
    with rl.Agent() as agent:
        peer = agent.connect(pipe.recv())
        for _ in PROMPT_TOKENS:
            request, theirs = pipe.recv()
            ours, start = [free.pop() for _ in theirs], time.perf_counter()
            arrival = peer.gather(LAYERS, theirs, out=cache, at=ours, notify=request.encode())
            arrival.wait()  # a server would decode other requests meanwhile
            milliseconds = 1000 * (time.perf_counter() - start)
            for layer, table in enumerate(cache):
                assert np.array_equal(table[ours], attention_state(request, layer, len(ours)))
            print(
                f"decode: {len(ours)} pages of {len(LAYERS)} layers in {milliseconds:.0f} ms; "
                f"the {request} request is exact"
            )


if __name__ == "__main__":
    near, far = multiprocessing.Pipe()
    prefiller = multiprocessing.Process(target=prefill, args=(far,), daemon=True)
    prefiller.start()
    far.close()
    decode(near)
    prefiller.join()
    raise SystemExit(prefiller.exitcode)
