"""Threads, processes, Numba's cache and other processors."""

import ctypes
import mmap
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given

from torchrl_shapes import kernels
from torchrl_shapes.kernels import bits, threads

from . import flat
from .cases import Case, assert_matches_oracle, cases, run_python, simple, with_gradient


@pytest.fixture(params=["openmp", "pool"])
def set_threads(monkeypatch, request):
    """Also makes small inputs worth sharing."""
    monkeypatch.setattr(threads, "_GRAIN", 64)
    if request.param == "pool":
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def results(case):
    return with_gradient(lambda x: flat.score(x, *case[1:]), case.logits, torch.ones(2, len(case.logits)))


@pytest.mark.parametrize("nvec", [(5, 40), (5, 140)])
def test_the_number_of_threads_changes_no_bit(set_threads, nvec):
    case, found = simple(101, nvec), []
    for count in 1, 3:
        set_threads(count)
        torch.manual_seed(0)
        found.append([*results(case), *flat.sample(case.logits, case.mask, 1, case.nvec, 2)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 2])
def test_threads_follow_torch(set_threads, count):
    set_threads(count)
    barrier, seen = threading.Barrier(count, timeout=60), set()

    def run(first, last):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            barrier.wait()

    threads.share(64, 64, run)
    assert len(seen) == count


def test_an_interrupt_reaches_the_caller(set_threads):
    def run(first, last):
        raise KeyboardInterrupt

    set_threads(2)
    with pytest.raises(KeyboardInterrupt):
        threads.share(64, 64, run)


def test_calls_from_several_threads(set_threads):
    set_threads(2)
    many = [simple(200 + i, (50,)) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(results, many)), [results(case) for case in many], rtol=0, atol=0
        )


def test_bfloat16_gradients_are_rounded_as_torch_rounds():
    case = simple(300, (37,), dtype=torch.bfloat16)
    assert torch.equal(results(case)[2], results(case._replace(logits=case.logits.float()))[2].bfloat16())


def test_a_gradient_large_enough_for_huge_pages():
    case = simple(300, (4001,))
    with kernels.use_backend("reference"):
        wanted = results(case)
    torch.testing.assert_close(results(case), wanted)


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "n"), [(3, 5), (16, 5), (19, 18), (2, 101)])
def test_nothing_past_the_last_row_is_read(dtype, rows, n):
    def at_end_of_page(tensor):
        pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0)
            == 0
        )
        return (
            pages[mmap.PAGESIZE - tensor.nbytes : mmap.PAGESIZE]
            .view(tensor.dtype)
            .view_as(tensor)
            .copy_(tensor)
        )

    case = Case(*map(at_end_of_page, simple(rows, (n,), dtype=dtype)[:3]), 1, (n,))
    assert_matches_oracle(case)
    assert flat.sample(case.logits, case.mask, 1, (n,), 1)[1].isfinite().all()


WORKERS = """
import math, multiprocessing, os, signal, sys, threading
import torch
from hypothesis import given
from torchrl_shapes import kernels

def check():
    torch.set_num_threads(2)
    logits, mask = torch.zeros(1, 1000).expand(2000, -1), torch.arange(1000)[None] < 4
    entropy = kernels.score(kernels.Operands(logits, mask, 1, (1000,)), None)[1]
    # No more of torch here: its own OpenMP threads hang in a forked child.
    assert kernels.last_backend() == "numba" and all(abs(x - math.log(4)) < 1e-6 for x in entropy.tolist())
    return [thread.name.split("_")[0] for thread in threading.enumerate()]

def in_worker():
    assert "torchrl" in check()

def after_main():
    threading.main_thread().join()
    kernels.threads._openmp = lambda: None
    check()
    print("ran after the main thread")

if __name__ == "__main__":
    assert "numba" not in sys.modules and "torchrl_shapes.kernels.cuda" not in sys.modules
    check()
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        worker = multiprocessing.get_context(method).Process(target=in_worker, daemon=True)
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0, method
    assert "torchrl_shapes.kernels.cuda" not in sys.modules
    if hasattr(os, "fork"):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            in_worker()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    threading.Thread(target=after_main).start()
"""


@pytest.mark.slow
def test_lazy_import_then_forked_spawned_and_late_workers(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    assert "ran after the main thread" in run_python(str(tmp_path / "workers.py"))


ENTROPY = """
import torch
from hypothesis import given
from torchrl_shapes import kernels
entropy = kernels.score(kernels.Operands(torch.zeros(1, 5), torch.arange(5)[None] < 4, 1, (5,)), None)[1]
print(round(entropy.exp().item(), 4), kernels.last_backend())
"""
CACHE_HITS = "print(len(kernels.cpu.score.forward.stats.cache_hits))"


@pytest.fixture
def install(tmp_path):
    """A copy of the kernels in a package that imports nothing else, and so starts sooner."""
    source, package = Path(kernels.__file__).parent, tmp_path / "torchrl_shapes"
    shutil.copytree(source, package / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "_private.py", "_tensors.py", "_versions.py", "errors.py", "shapes.py", "values.py":
        shutil.copy(source.parent / name, package)
    (package / "__init__.py").touch()
    return package / "kernels"


@pytest.mark.slow
def test_compiled_code_is_cached_until_the_vector_code_changes(install, tmp_path):
    hits = []
    for edit in "", "", "# edited\n":
        with (install / "cpu" / "simd" / "access.py").open("a") as file:
            file.write(edit)
        hits.append(run_python("-c", ENTROPY + CACHE_HITS, cwd=tmp_path, NUMBA_CACHE_DIR="").split())
    assert hits == [["4.0", "numba", count] for count in "010"]


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "kept"), [("nbi", 0), ("nbc", 0.5)])
def test_a_damaged_cache_is_written_anew(install, tmp_path, suffix, kept):
    def run():
        return run_python("-c", ENTROPY + CACHE_HITS, cwd=tmp_path, NUMBA_CACHE_DIR="").split()

    run()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert [run(), run()] == [["4.0", "numba", count] for count in "01"]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_cache_that_cannot_be_written(install, tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    assert run_python("-B", "-c", full + ENTROPY, cwd=tmp_path, NUMBA_CACHE_DIR="").split() == [
        "4.0",
        "numba",
    ]
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("n", [1, 7, 19, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_operands_that_end_at_an_unreadable_page(n, dtype):
    def guarded(tensor):
        memory = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
        end = ctypes.c_void_p(memory.data_ptr() + mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(end, mmap.PAGESIZE, 0) == 0
        return (
            memory[mmap.PAGESIZE - tensor.nbytes : mmap.PAGESIZE]
            .view(tensor.dtype)
            .view_as(tensor)
            .copy_(tensor)
        )

    case = simple(3, (n,), dtype=dtype)
    assert_matches_oracle(case._replace(logits=guarded(case.logits), mask=guarded(case.mask)))


@pytest.mark.slow
def test_a_read_only_install_with_no_home(install, tmp_path):
    blocked = install / "cpu" / "__pycache__"
    blocked.touch()  # a file where each cache folder would be: unlike permissions, this stops root too
    env = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_DIR": ""}
    assert run_python("-c", ENTROPY, cwd=tmp_path, **env).split() == ["4.0", "numba"]
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.slow
def test_without_numba_the_reference_serves(install, tmp_path):
    assert run_python("-c", ENTROPY, cwd=tmp_path, NUMBA_DISABLE_JIT="1").split() == ["4.0", "reference"]


# The second asks for the loops that are written for AVX-512, and then denies LLVM its instructions.
@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "+avx512bw,-sse3"])
def test_a_processor_without_vector_extensions(tmp_path, features):
    tests = [f"tests/kernels/test_{name}.py" for name in ("score", "sample", "dense", "linear")]
    tests.append("tests/kernels/test_cpu.py::test_a_packed_mask_gives_the_same_bits_as_a_plain_one")
    env = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert " passed" in run_python("-m", "pytest", "-qx", "-k", "numba or packed", *tests, **env)


@given(cases())
def test_a_packed_mask_gives_the_same_bits_as_a_plain_one(case):
    weights, found = torch.randn(2, len(case.logits)), []
    for mask in (case.mask, bits.pack(case.mask)):
        torch.manual_seed(0)
        scores = with_gradient(lambda x, mask=mask: flat.score(x, mask, *case[2:]), case.logits, weights)
        found.append((scores, flat.sample(case.logits, mask, case.repeat, case.nvec, 3), bits.unpack(mask)))
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)
