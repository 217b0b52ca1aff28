from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info

from mtdist._numeric.threads import get_thread_count, limit_threads, map_threads


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def get_counts_under_limit(count):
    with limit_threads(count):
        return get_thread_count(), get_blas_thread_counts()


def test_limit_threads_applies_in_any_thread_and_restores_count():
    assert get_counts_under_limit(1) == (1, {1})
    original_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_counts_under_limit, 1).result() == (1, {1})
    assert get_blas_thread_counts() == original_counts


def test_limit_threads_applies_lowest_of_overlapping_limits():
    with ThreadPoolExecutor(1) as pool, limit_threads(2):
        assert pool.submit(get_counts_under_limit, 1).result() == (1, {1})
        assert get_blas_thread_counts() == {2}
        assert pool.submit(get_counts_under_limit, 3).result() == (3, {2})


def test_map_threads_keeps_order_and_limits_each_call():
    with limit_threads(2):
        results = map_threads(lambda index: (index, get_thread_count()), range(20))
    assert results == [(index, 1) for index in range(20)]
