from concurrent.futures import ThreadPoolExecutor

from amp.model.blobs import Scratch


def test_threads_that_keep_and_read_at_once_get_their_own_bytes():
    scratch = Scratch()

    def comes_back(number):
        content = number.to_bytes(2) * 10_000
        kept = scratch.keep(content)
        return all(b"".join(kept.chunks()) == content for _ in range(5))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(comes_back, range(400)))
