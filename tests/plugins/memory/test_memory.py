from concurrent.futures import ThreadPoolExecutor

import tensorkeep
from tensorkeep import filesystem as fs


def test_files_outlive_a_reconfigured_store(memory_root):
    fs.write_bytes(f"{memory_root}/file", b"data")
    tensorkeep.configure(memory_root, retry=fs.RetryPolicy(deadline=1))
    assert fs.read_bytes(f"{memory_root}/file") == b"data"
    tensorkeep.configure(memory_root, retry=None)


def test_appenders_lose_nothing(memory_root):
    def append(number):
        with fs.open(memory_root, "a") as file:
            print(number, file=file)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(append, range(200)))
    assert sorted(map(int, fs.read_bytes(memory_root).split())) == list(range(200))
