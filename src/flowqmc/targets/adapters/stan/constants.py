"""Rewriting a Stan program so that its density keeps every constant."""

import re

from flowqmc.targets.adapters.stan.tokens import Statement, Tokens

_DISCRETE = re.compile(
    r"bernoulli|binomial|beta_binomial|beta_neg_binomial|categorical|dirichlet_multinomial"
    r"|discrete_range|hypergeometric|multinomial|neg_binomial|ordered_|poisson|yule_simon"
)


def with_constants(code: str) -> str:
    """The same program, with `~`, `_lupdf` and `_lupmf` replaced by their normalised forms."""
    tokens = Tokens(code)
    renamed = [
        (tokens.span(position, position), re.sub(r"_lup(df|mf)$", r"_lp\1", word))
        for position, word in enumerate(tokens.words)
        if word.endswith(("_lupdf", "_lupmf"))
    ]
    tokens = Tokens(_edited(code, renamed))
    increments = [
        (tokens.span(statement.start, statement.end), _increment(tokens, statement))
        for statement in tokens.distribution_statements()
    ]
    return _edited(tokens.code, increments)


def _increment(tokens: Tokens, statement: Statement) -> str:
    family = tokens.words[statement.tilde + 1]
    is_discrete = f"{family}_lpmf" in tokens.words or (
        _DISCRETE.match(family) and f"{family}_lpdf" not in tokens.words
    )
    variate = tokens.text(statement.start, statement.tilde - 1)
    arguments = tokens.items(statement.tilde + 2)

    def call(suffix: str, at: str) -> str:
        return f"{family}_{suffix}({' | '.join(filter(None, [at, ', '.join(arguments)]))})"

    density = call("lpmf" if is_discrete else "lpdf", variate)
    lower, upper = tokens.items(statement.closing + 2) if statement.is_truncated else ("", "")
    if not (lower or upper):
        return f"target += {density};"
    below = f"({lower}) - 1" if is_discrete else lower
    log_mass = call("lcdf", upper) if upper else call("lccdf", below)
    if lower and upper:
        log_mass = f"log_diff_exp({log_mass}, {call('lcdf', below)})"
    # The statement itself checks the bounds, and its difference from the untruncated one is the
    # truncation. With scalar arguments, stanli 0.24 leaves that out for a vector of parameters.
    are_scalars = " && ".join(f"size({argument}) == 1" for argument in arguments if argument)
    return f"""{{
        real flowqmc_start = target();
        {tokens.text(statement.start, statement.end)}
        real flowqmc_truncated = target() - flowqmc_start;
        {tokens.text(statement.start, statement.closing)};
        real flowqmc_both = target() - flowqmc_start;
        target += {density} - flowqmc_both;
        if ({are_scalars or 1}) target += -size({variate}) * {log_mass};
        else target += 2 * flowqmc_truncated - flowqmc_both;
    }}"""


def _edited(code: str, edits: list[tuple[slice, str]]) -> str:
    for span, text in reversed(edits):
        code = code[: span.start] + text + code[span.stop :]
    return code
