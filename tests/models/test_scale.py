"""The mechanisms for large logs: blocks and worker processes do not change results, and samples are stable."""

import pickle
import shutil
from dataclasses import astuple, replace

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

import limner
from limner.common import engines
from limner.common.i18n import Renderer
from limner.data.interactions.dataset import Interactions
from limner.data.interactions.encoded_events import EncodedEvents
from limner.evaluation.statistics import compute_log_statistics
from limner.kernels.csr import CsrMatrix
from limner.models import ALS, Auto, BuyAgain, ItemCF, RP3beta, TagNorm, load
from limner.models.auto import sampling, tuning
from limner.models.neighbors import find_nearest_neighbors
from limner.models.similarity import _find_content_neighbors
from limner.serving.candidate_index import RankedLists
from limner.serving.precomputation import build_candidate_index


class PicklingEngine(engines.Engine):
    """An engine that pickles every task and result, as Spark does, and records what it was asked to do."""

    worker_count = 2

    def __init__(self):
        super().__init__()
        self.pickle_closure = pytest.importorskip("pyspark.cloudpickle").dumps
        self.task_counts = []
        self.broadcast_values = []

    def map_tasks(self, function, tasks, title="Working", single_threaded=False):
        self.task_counts.append(len(tasks))
        results = []
        with engines.use_engine(engines.Engine()):
            for task in tasks:
                remote_function, remote_task = pickle.loads(self.pickle_closure((function, task)))
                results.append(pickle.loads(pickle.dumps(remote_function(remote_task))))
        return iter(results)

    def broadcast_value(self, value):
        self.broadcast_values.append(value)
        pickled_value = pickle.dumps(value)
        return lambda: pickle.loads(pickled_value)


@pytest.fixture(scope="module")
def interactions():
    return EncodedEvents.from_events(limner.read_events(limner.datasets.synthetic_shop(30_000))).to_interactions()


@pytest.fixture(scope="module")
def auto_model(interactions):
    return Auto(effort="low", repeats=True).fit_interactions(interactions)


def use_small_blocks(monkeypatch):
    monkeypatch.setattr("limner.kernels.csr.ENTRIES_PER_BLOCK", 5_000)
    monkeypatch.setattr("limner.models.user_blocks.ENTRIES_PER_BLOCK", 5_000)


def convert_to_dense(matrix):
    shape = matrix.row_count, matrix.column_count
    return sparse.csr_array((matrix.values, matrix.column_indices, matrix.offsets), shape).toarray()


def sample_user_ids(interactions, event_count, seed):
    return set(sampling.sample_users(interactions, event_count, seed).users.ids.to_pylist())


@pytest.mark.parametrize("seed", range(3))
def test_blockwise_csr_operations_match_dense_matrix(seed, monkeypatch):
    monkeypatch.setattr("limner.kernels.csr.ENTRIES_PER_BLOCK", 7)
    generator = np.random.default_rng(seed)
    values = generator.integers(1, 9, (30, 12))
    is_nonzero = generator.random((30, 12)) < generator.random((30, 1)) - 0.2
    dense = np.where(is_nonzero, values, 0)
    matrix = CsrMatrix.from_entries(*dense.nonzero(), dense[is_nonzero].astype(float), *dense.shape)
    row_scales = generator.random(30)
    column_scales = generator.random(12)

    assert np.array_equal(matrix.sum_rows(power=2), (dense**2).sum(axis=1))
    assert np.array_equal(matrix.sum_columns(), dense.sum(axis=0))
    scaled = convert_to_dense(matrix.scale_values(row_scales, column_scales))
    assert np.allclose(scaled, dense * row_scales[:, None] * column_scales)
    assert np.array_equal(convert_to_dense(matrix.filter_entries(matrix.values > 4)), np.where(dense > 4, dense, 0))
    dense_with_empty_row = np.vstack([dense, np.zeros(12)])
    for row_indices in ([3, 4, -1, 5, 6], [5, 4, 4], [-1]):
        assert np.array_equal(
            convert_to_dense(matrix.take_rows(np.array(row_indices))), dense_with_empty_row[row_indices]
        )


@pytest.mark.parametrize("model", [ItemCF(half_life=30, iuf=True), BuyAgain(), TagNorm(half_life=9)], ids=repr)
def test_block_size_does_not_affect_recommendations(interactions, model, monkeypatch):
    blocked_ids = interactions.items.ids[:40].to_pylist()
    expected = replace(model).fit_interactions(interactions).recommend(explain=True, block=blocked_ids)
    use_small_blocks(monkeypatch)
    actual = replace(model).fit_interactions(interactions).recommend(explain=True, block=iter(blocked_ids))
    assert actual["item"].num_chunks > 2
    assert actual.equals(expected)


@pytest.mark.parametrize(("model", "job_count"), [(ItemCF(), 1), (RP3beta(), 1), (ALS(factors=8, iterations=2), 5)])
def test_distributed_fit_is_bitwise_identical(model, job_count):
    interactions = Interactions.from_matrix(sparse.random(900, 300, 0.15, random_state=0))
    engine = PicklingEngine()
    with engines.use_engine(engine):
        distributed_model = replace(model).fit_interactions(interactions)
    assert len(engine.task_counts) == job_count
    assert min(engine.task_counts) > 1
    assert sum(not isinstance(value, np.ndarray) for value in engine.broadcast_values) <= 2
    assert distributed_model.recommend().equals(replace(model).fit_interactions(interactions).recommend())


def test_loaded_model_is_broadcast_as_path_until_file_is_replaced(auto_model, monkeypatch):
    expected = auto_model.recommend(n=5)
    auto_model.save("model.arrow")
    loaded_model = load("model.arrow")
    use_small_blocks(monkeypatch)
    engine = PicklingEngine()
    with engines.use_engine(engine):
        assert loaded_model.recommend(n=5).equals(expected)
        assert engine.task_counts
        assert not engine.broadcast_values
        ItemCF().fit_interactions(auto_model.fit_result.interactions).save("other.arrow")
        shutil.move("other.arrow", "model.arrow")
        assert loaded_model.recommend(n=5).equals(expected)


def test_candidate_index_is_identical_when_distributed_and_spilled(auto_model, interactions, tmp_path, monkeypatch):
    user_ids = interactions.users.ids
    identity_table = pa.table({"key": user_ids, "person": user_ids})
    rule_schema = pa.schema({"left": pa.list_(pa.string()), "right": pa.string(), "confidence": pa.float64()})
    tables = user_ids, interactions.items.ids, identity_table, rule_schema.empty_table()
    expected = build_candidate_index(auto_model, *tables)

    use_small_blocks(monkeypatch)
    monkeypatch.setattr("limner.common.engines.spill_buffer._MAX_IN_MEMORY_BYTES", 1_000)
    engine = PicklingEngine()
    engine.scratch_directory = tmp_path
    with engines.use_engine(engine):
        actual = build_candidate_index(auto_model, *tables)
    assert not actual.discovery_candidates.indices.flags.writeable  # It is memory-mapped from the spill file.
    for name, expected_lists in vars(expected).items():
        if isinstance(expected_lists, RankedLists):
            np.testing.assert_equal(astuple(vars(actual)[name]), astuple(expected_lists), err_msg=name)


def test_sample_excludes_outliers_and_is_stable_as_log_grows(monkeypatch):
    monkeypatch.setattr(sampling, "LARGE_LOG_EVENT_COUNT", 0)
    outlier_user = 7
    matrix = sparse.random(400, 20_000, 0.0005, "lil", random_state=0)
    matrix[outlier_user] = 1
    initial_log = Interactions.from_matrix(matrix[:380])
    grown_log = Interactions.from_matrix(matrix[:400])
    initial_sample = sample_user_ids(initial_log, 1_000, seed=0)
    assert 80 < len(initial_sample) < 120
    assert {user for user in sample_user_ids(grown_log, 1_000, seed=0) if user < 380} <= initial_sample
    assert len(initial_sample & sample_user_ids(initial_log, 1_000, seed=1)) < len(initial_sample) / 2
    assert outlier_user not in sample_user_ids(initial_log, 10**6, seed=0)


def test_auto_reports_sampling_and_reuses_sampled_selection(interactions, monkeypatch):
    monkeypatch.setattr(sampling, "LARGE_LOG_EVENT_COUNT", 0)
    monkeypatch.setattr("limner.models.auto.model.TUNING_SAMPLE_EVENT_COUNT", 12_000)
    monkeypatch.setattr("limner.models.auto.search.FINAL_SAMPLE_EVENT_COUNT", 20_000)
    budget = replace(tuning.SEARCH_BUDGETS["normal"], tuned_model_count=0, max_reranked_users=100, max_memory_bytes=1e6)
    monkeypatch.setitem(tuning.SEARCH_BUDGETS, "normal", budget)
    model = Auto().fit_interactions(interactions)
    selection = model.choice
    assert 0 < selection.sampled_user_count < len(interactions.users) == len(model.fit_result.interactions.users)
    assert f"a sample of {selection.sampled_user_count:,} users" in selection.describe()
    chinese_summary = Renderer("zh").render(selection.describe())
    assert "sample" not in chinese_summary
    assert "days" not in chinese_summary
    assert not selection.ranker
    assert "next-item" not in selection.applicable_components

    monkeypatch.delattr("limner.models.auto.model.select_models")
    assert Auto().reuse_selection(selection).fit_interactions(interactions).choice == selection


def test_snapshot_statistics_match_log_statistics(shared_workspace):
    partitions = (partition.columns for partition in shared_workspace._get_profiles().timelines.partitions)
    interactions = shared_workspace.model().fit_result.interactions
    assert compute_log_statistics(interactions, partitions) == limner.stats(shared_workspace.events())


def test_deduplicated_content_search_matches_search_per_row():
    dense = np.random.default_rng(0).random((60, 4)) < 0.4
    vectors = CsrMatrix.from_pair_counts(*dense.nonzero(), *dense.shape)
    row_indices = np.arange(-1, 60, dtype=np.int32)
    expected = find_nearest_neighbors(
        vectors.take_rows(row_indices), row_indices, vectors.to_transposed(), vectors.sum_rows(), 3, ordered=True
    )
    np.testing.assert_equal(astuple(_find_content_neighbors(row_indices, 3, vectors)), astuple(expected))
