import numpy as np
import pytest
from quantised_graphs import correlated, matrix

from amp.model.formats import FP16
from amp.policy.weight_formats import Storage, Use, WeightFormat
from amp.quantise.ladder import Ladder, Option, effect_of, size_of
from amp.quantise.rounding import Feedback, Moments, round_matrix

FORMATS = [
    WeightFormat(frozenset([Use.MATMUL]), 4, Storage.PACKED, 32),
    WeightFormat(frozenset([Use.MATMUL]), 4, Storage.DEQUANTIZE, 64),
    WeightFormat(frozenset([Use.MATMUL]), 8, Storage.CAST),
]
WEIGHT = np.float32(matrix(128, 80, 0).T)
SEEN, UNSEEN = (np.concatenate([each["x"] for each in correlated(seed=seed)]) for seed in (0, 1))


def values(rounding, stored, columns=128):
    return rounding.codes * np.repeat(rounding.scales, stored.block or columns, 1)[:, :columns]


@pytest.mark.parametrize("stored", FORMATS)
def test_the_samples_lower_the_error_on_inputs_that_were_not_seen(stored):
    feedback = Feedback.of(Moments(SEEN.T @ SEEN, len(SEEN)))
    plain, fitted = (values(round_matrix(WEIGHT, stored, FP16, each), stored) for each in (None, feedback))
    assert np.linalg.norm(UNSEEN @ (fitted - WEIGHT).T) < 0.6 * np.linalg.norm(UNSEEN @ (plain - WEIGHT).T)


@pytest.mark.parametrize("stored", FORMATS)
def test_one_vector_does_little_harm_to_inputs_unlike_it(stored):
    feedback = Feedback.of(Moments(SEEN[:1].T @ SEEN[:1], 1))
    plain, fitted = (values(round_matrix(WEIGHT, stored, FP16, each), stored) for each in (None, feedback))
    assert np.linalg.norm(fitted - WEIGHT) < 1.6 * np.linalg.norm(plain - WEIGHT)


@pytest.mark.parametrize("stored", FORMATS)
def test_codes_fit_their_bits_and_the_loss_is_the_real_one(stored):
    weight = WEIGHT[:, :100].copy()
    weight[3] = 0
    rounding = round_matrix(weight, stored, FP16, None)
    assert -(2 ** (stored.bits - 1)) <= rounding.codes.min() < rounding.codes.max() < 2 ** (stored.bits - 1)
    assert np.array_equal(rounding.scales, np.float16(rounding.scales))
    assert stored.storage is Storage.PACKED or rounding.scales.min() >= 0
    lost = np.square(values(rounding, stored, 100) - weight).sum() / np.square(weight).sum()
    assert rounding.loss == pytest.approx(lost, rel=1e-3)
    assert lost**0.5 < {4: 0.11, 8: 0.007}[stored.bits]


@pytest.mark.parametrize("gram", [np.zeros((4, 4)), np.full((4, 4), np.inf)])
def test_inputs_that_say_nothing_give_plain_rounding(gram):
    assert Feedback.of(Moments(gram, 9)) is None


def test_the_ladder_spends_bytes_where_they_lose_most_error():
    def options(effect, size):
        return [Option(4, size, effect), Option(8, 2 * size, effect / 256), Option(16, 4 * size, 0)]

    ladder = Ladder({"large": options(10, 1000), "keen": options(5, 10), "dull": options(0.01, 10)})
    assert [option.bits for option in ladder.within(1030).values()] == [4, 8, 4]
    assert [option.bits for option in ladder.within(1200).values()] == [4, 16, 16]
    rungs = [ladder.at(rung) for rung in range(ladder.top + 1)]
    assert list(map(size_of, rungs)) == sorted(map(size_of, rungs))
    assert effect_of(rungs[-1]) == 0

    def score_at(rung):
        return effect_of(rungs[rung]) ** 0.5

    found = ladder.lowest_rung(score_at, (rungs[0], score_at(0)), 0.8)
    assert score_at(found) <= 0.8 < score_at(found - 1)
