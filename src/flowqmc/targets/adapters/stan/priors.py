"""Reading from a Stan program where its priors may not integrate to 1.

Stan never needs them to, so programs often leave it unsaid. The evidence does.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from flowqmc.targets.adapters.stan.tokens import Tokens
from flowqmc.targets.named_draws import shown

_ON_THE_LINE = re.compile(
    r"(std_|skew_|exp_mod_|multi_|matrix_)?normal|(multi_)?student_t|cauchy|logistic|gumbel"
    r"|(skew_)?double_exponential"
)
_POSITIVE = re.compile(
    r"exponential|(inv_)?gamma|lognormal|(inv_|scaled_inv_)?chi_square|weibull|frechet|rayleigh"
)
_CONFINED_TYPES = {"ordered", "positive_ordered", "sum_to_zero_vector", "sum_to_zero_matrix"}


class _Declaration(NamedTuple):
    name: str
    is_confined: bool
    bounds: str  # such as "lower=0,upper=1"


def doubts_of_priors(code: str) -> tuple[str, ...]:
    """A sentence for the parameters whose priors are cut by bounds, and one for those with none."""
    tokens = Tokens(code)
    densities, cut, flat = list(_densities(tokens)), [], []
    for name, is_confined, bounds in _declarations(tokens):
        own = [(family, whole) for variate, family, whole in densities if name in variate]
        if not own and bounds != "lower=0,upper=1":
            flat.append(name)
        elif is_confined and any(
            not is_whole and (_ON_THE_LINE.match(family) or bounds != "lower=0")
            for family, is_whole in own
            if _ON_THE_LINE.match(family) or _POSITIVE.fullmatch(family)
        ):
            cut.append(name)
    doubts = {
        f"The evidence is that of the program as written, in which the priors of {shown(cut)} are "
        "cut by constraints and not normalised again. A half-normal thus lacks log 2; write its "
        "truncation, as in T[0, ].": cut,
        f"No distribution statement names {shown(flat)}. A flat prior counts as a density of 1, so "
        "with one the evidence compares only with that of a model that has the same.": flat,
    }
    return tuple(doubt for doubt, names in doubts.items() if names)


def _densities(tokens: Tokens) -> Iterator[tuple[list[str], str, bool]]:
    """The words of each variate, its family, and whether the program sees to its truncation."""
    words = tokens.words

    def is_corrected(family: str) -> bool:
        return f"{family}_lccdf" in words or f"{family}_lcdf" in words

    for statement in tokens.distribution_statements():
        family, variate = words[statement.tilde + 1], words[statement.start : statement.tilde]
        yield variate, family, statement.is_truncated or is_corrected(family)
    for position, (word, after) in enumerate(pairwise(words)):
        if (match := re.fullmatch(r"(\w+)_lu?pdf", word)) and after == "(":
            call = [*words[position + 2 : tokens.partners[position + 1]], "|"]
            yield call[: call.index("|")], match[1], is_corrected(match[1])


def _declarations(tokens: Tokens) -> Iterator[_Declaration]:
    for text in " ".join(tokens.words[i] for i in tokens.block("parameters")).split(";")[:-1]:
        # The type is followed by one name or several.
        declared = re.fullmatch(r"(.*?) ((?:\w+ , )*\w+) ", text.lstrip())
        assert declared is not None
        kind = declared[1].split()
        is_confined = bool({"lower", "upper", *_CONFINED_TYPES} & set(kind))
        bounds = re.sub(r"\.0*(?=,|$)", "", "".join(kind).partition("<")[2].partition(">")[0])
        yield from (_Declaration(n, is_confined, bounds) for n in declared[2].split(" , "))
