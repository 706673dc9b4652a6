import itertools
import random

import pytest

from hlo.errors import FusionError
from indexing import Constraint, IndexingMap, Interval, parse_map, reshape_map
from indexing.expr import constant
from indexing.map import variables


def simplified(text):
    return str(parse_map(text).simplify())


def test_reshape_and_its_inverse_cancel():
    there, back = reshape_map((8, 6), (4, 12)), reshape_map((4, 12), (8, 6))
    assert str(there.compose(back)) == "(d0, d1) -> (d0, d1), domain: d0 in [0, 3], d1 in [0, 11]"


@pytest.mark.parametrize(
    "text",
    [
        "() -> ()",
        "KNOWN EMPTY",
        "(d0)[s0]{rt0} -> (d0 + rt0, s0), domain: d0 in [0, 3], s0 in [-2, 9], rt0 in [0, 5], d0 + s0 in [0, 4]",
        "(d0, d1) -> (-d0 + (d1 floordiv 4) * 3 - 1, (d0 + d1) mod 3), domain: d0 in [0, 7], d1 in [0, 11]",
    ],
)
def test_text_round_trips(text):
    assert str(parse_map(text)) == text


def test_variables_may_have_any_names():
    text = "(th_x)[i] -> (4 * th_x + i ceildiv 2),\ndomain:\nth_x in [0, 3],\ni in [0, 7]"
    assert str(parse_map(text)) == "(d0)[s0] -> (d0 * 4 + (s0 + 1) floordiv 2), domain: d0 in [0, 3], s0 in [0, 7]"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected '\\('"),
        ("(d0) -> (d0)", "expected ','"),
        ("(d0) -> (d1), domain: d0 in [0, 3]", "'d1' is not declared"),
        ("(d0) -> (d0 * d0), domain: d0 in [0, 3]", "constant factor"),
        ("(d0) -> (d0 mod 0), domain: d0 in [0, 3]", "positive constant"),
        ("(d0, d0) -> (), domain: d0 in [0, 3]", "declared twice"),
        ("(d0) -> (d0) d0, domain: d0 in [0, 3]", "after the results"),
        ("(d0) -> (d0), domain: d0 in [0]", "two ends"),
        ("() -> (" + "(" * 500 + "1" + ")" * 501, "too deeply"),
    ],
)
def test_bad_text_names_its_cause(text, cause):
    with pytest.raises(FusionError, match=cause):
        parse_map(text)


def test_a_constraint_on_one_variable_becomes_its_bounds():
    text = "(d0) -> (d0 mod 8), domain: d0 in [0, 99], d0 floordiv 8 in [2, 2]"
    assert simplified(text) == "(d0) -> (d0 - 16), domain: d0 in [16, 23]"


def test_a_strided_range_is_rescaled_and_an_unused_one_dropped():
    text = "()[s0, s1] -> (s1), domain: s0 in [0, 4], s1 in [0, 9], s1 mod 3 in [1, 1]"
    assert simplified(text) == "()[s0] -> (s0 * 3 + 1), domain: s0 in [0, 2]"


def test_contradictions_are_known_empty():
    assert simplified("(d0) -> (d0), domain: d0 in [0, 9], d0 * 2 in [3, 3]") == "KNOWN EMPTY"


def test_ranks_must_match():
    with pytest.raises(FusionError, match="cannot feed"):
        IndexingMap.identity((2,)).compose(IndexingMap.identity((2, 2)))
    with pytest.raises(FusionError, match="one value for each"):
        IndexingMap.identity((2,)).evaluate((0, 0))


def random_map(rng, rank, results):
    dimensions, ranges, runtime = (
        tuple(Interval(low := rng.choice((0, 0, -2, 1)), low + rng.randint(0, 4)) for _ in range(count))
        for count in (rank, rng.randint(0, 2), rng.choice((0, 0, 0, 1)))
    )
    names = [*variables("d", dimensions), *variables("s", ranges), *variables("rt", runtime)]

    def expr():
        total = constant(rng.randint(-1, 2))
        for _ in range(rng.randint(1, 2)):
            total = total + rng.choice(names) * rng.choice((1, 1, 1, -1, 2, 3))
            total = rng.choice((total, total, total // rng.randint(2, 3), total % rng.randint(2, 3)))
        return total

    def constraint(e):
        low = rng.randint(e.low - 1, e.high)
        return Constraint(e, low, low + rng.choice((0, 0, 1, 3, 6)))

    constraints = tuple(constraint(expr()) for _ in range(rng.randint(0, 2)))
    return IndexingMap(
        dimensions, tuple(expr() for _ in range(results)), ranges, runtime, constraints, (None,) * len(runtime)
    )


def points(found):
    return itertools.product(*(range(low - 1, high + 2) for low, high in found.dimensions))


def test_simplify_and_text_keep_the_relation():
    for seed in range(200):
        original = random_map(rng := random.Random(seed), rng.randint(1, 2), 2)
        simple = original.simplify()
        assert simple.simplify() == simple, seed
        assert all(simple.image(point) == original.image(point) for point in points(original)), (seed, original, simple)
        assert simple.is_known_empty or str(parse_map(str(simple))) == str(simple), seed


def test_compose_is_one_map_after_the_other():
    for seed in range(200):
        rng = random.Random(seed)
        first, second = random_map(rng, 1, 1), random_map(rng, 1, 2)
        both = first.compose(second)
        for point in points(first):
            assert both.image(point) == {end for middle in first.image(point) for end in second.image(middle)}, seed


def test_inverse_is_the_relation_read_backwards():
    for seed in range(150):
        forward = random_map(rng := random.Random(seed), rng.randint(1, 2), 1)
        backward = forward.inverse((6,))
        images = {point: forward.image(point) for point in points(forward)}
        for end in range(6):
            assert backward.image((end,)) == {point for point, image in images.items() if (end,) in image}, seed


@pytest.mark.parametrize(
    ("written", "folded"),
    [
        ("tid - (tid floordiv 4) * 4", "d0 mod 4"),
        ("tid + bl.x - ((tid + 7) / 4) * 4", "d1 + (d0 + 3) mod 4 - 7"),
        ("(tid - (tid floordiv 4) * 4) floordiv 2", "(d0 floordiv 2) mod 2"),
        ("min(10, tid) + max(bl.x, 12)", "min(d0, 10) + 12"),
        ("max(tid - 3, bl.x) * 2 floordiv 4", "max(d0 - 3, d1) floordiv 2"),
    ],
)
def test_maps_as_xla_prints_them(written, folded):
    parsed = parse_map(f'#xla.indexing_map<"(tid, bl.x) -> ({written}),"\n "domain: tid in [0, 99], bl.x in [0, 9]">')
    assert str(parsed.results[0]) == folded and parse_map(str(parsed)) == parsed
    python = written.replace("floordiv", "/").replace("/", "//").replace("bl.x", "block")
    for tid, block in [(0, 0), (5, 9), (11, 7), (99, 3)]:
        assert parsed.evaluate((tid, block)) == (eval(python, {"tid": tid, "block": block}),)
