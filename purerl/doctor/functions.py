"""Checks a user's function against purerl's own, on generated inputs.

`check_formula` shrinks a failing input, and names the known mistake that explains the answers.
`formulas.py` has the formulas and their mistakes. `check_sampler` tests a prioritised sampler.
"""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purerl.doctor import arrays
from purerl.doctor.arrays import to_numpy
from purerl.errors import InputError, suggest
from purerl.health.findings import Diagnosis, Finding, format_numbers
from purerl.replay import Priorities, importance_weights

# Other spellings of the arguments' names.
_ALIASES = {
    "reward": "rewards",
    "value": "values",
    "next_value": "last_value",
    "bootstrap": "last_value",
    "done": "dones",
    "mask": "masks",
    "last_values": "last_value",
    "last_done": "next_done",
    "discount": "discounts",
    "gae_lambda": "lam",
    "lambda_": "lam",
    "n_step": "n",
    "n_steps": "n",
    "log_prob": "log_probs",
    "old_log_prob": "old_log_probs",
    "advantage": "advantages",
    "epsilon": "clip_range",
    "clip": "clip_range",
    "action": "actions",
    "mu": "mean",
    "sigma": "std",
    "target": "targets",
    "weight": "weights",
    "batch_size": "size",
}


def match_parameters(fn: Callable[..., Any], known: Collection[str]) -> dict[str, str]:
    """Map each parameter of `fn` to the `known` argument name that it stands for.

    Common aliases match too, and beside `episode_starts`, `dones` means `next_done`. An unmatched
    parameter is left out if it is optional, and otherwise raises `InputError`.
    """
    if not callable(fn):
        raise InputError(f"A function is needed, not {fn!r}.")
    try:
        signature = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError) as error:
        raise InputError(f"The arguments of {fn!r} cannot be read. Wrap it in a lambda.") from error
    found = {}
    for parameter in signature:
        name = parameter.name if parameter.name in known else _ALIASES.get(parameter.name, "")
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name in known and parameter.kind != parameter.POSITIONAL_ONLY:
            found[parameter.name] = name
        elif parameter.default is parameter.empty and not variadic:
            hint = suggest(parameter.name, known).partition(" Choose")[0]
            raise InputError(
                f"Arguments are given by name, and '{parameter.name}' is none of this check's "
                f"arguments.{hint} Wrap the function in a lambda that takes any of: "
                f"{', '.join(known)}."
            )
    if "episode_starts" in found.values():  # Stable-Baselines3's dones are then the final flags
        return {key: "next_done" if name == "dones" else name for key, name in found.items()}
    return found


class _ArrayKind(NamedTuple):
    """The framework of a function's arrays, and the dtype of its flags (`1 - done` or `~done`)."""

    framework: str
    flags: type

    def convert(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if self.framework == "list":
            return value.tolist()
        real = np.float64 if self.framework == "numpy" else np.float32
        kinds: dict[str, Any] = {"b": self.flags, "i": np.int64, "f": real}
        value = value.astype(kinds[value.dtype.kind])
        if self.framework == "torch":
            return arrays.torch().from_numpy(value)
        return jnp.asarray(value) if self.framework == "jax" else value

    def owns(self, result: Any) -> bool:
        """Return whether `result` is this framework's array. Always True for NumPy and lists."""
        return {"torch": arrays.is_tensor(result), "jax": isinstance(result, jax.Array)}.get(
            self.framework, True
        )


class _Caller(NamedTuple):
    """Calls a user's function with NumPy arguments converted to the arrays that it accepts.

    `names` maps each of the function's parameters to the argument that it stands for.
    """

    fn: Callable[..., Any]
    names: Mapping[str, str]
    array_kind: _ArrayKind

    def call(self, arguments: Mapping[str, Any], **native: Any) -> Any:
        """Call the function on converted `arguments`, overridden by unconverted `native` ones."""
        given = {name: self.array_kind.convert(value) for name, value in arguments.items()} | native
        return self.fn(**{parameter: given[name] for parameter, name in self.names.items()})

    def first_result(self, arguments: Mapping[str, Any], **native: Any) -> Any:
        """Call the function; return its result, or the first item of a tuple or pair of arrays."""
        result = self.call(arguments, **native)
        pair = isinstance(result, list) and len(result) == 2 and len(np.shape(result[0])) > 0
        pair = pair and np.size(arguments.get("rewards", 0)) == np.shape(result[0])[0]
        return result[0] if pair or isinstance(result, tuple) else result

    def gradient(self, arguments: Mapping[str, Any], name: str, mean: bool) -> np.ndarray | None:
        """Return the gradient of the result's sum, or `mean`, with respect to argument `name`.

        Return None if the function cannot be differentiated.
        """

        def total(value: Any) -> Any:
            result = self.first_result(arguments, **{name: value})
            return result.mean() if mean else result.sum()

        value = self.array_kind.convert(arguments[name])
        try:
            if self.array_kind.framework == "jax":
                return arrays.to_numpy(jax.grad(total)(value))
            if self.array_kind.framework == "torch":
                with arrays.torch().enable_grad():
                    if (result := total(value.requires_grad_() * 1)).requires_grad:
                        result.backward()
                return np.zeros(value.shape) if value.grad is None else arrays.to_numpy(value.grad)
        except Exception:  # such as NumPy code that happened to accept these arrays
            return None
        return None


def _working_callers(
    fn: Callable[..., Any], names: Mapping[str, str], arguments: Mapping[str, Any]
) -> list[_Caller]:
    """Try `fn` on PyTorch, JAX, NumPy and list inputs; return a caller for each that works.

    Flags are tried as floats, then as bools. PyTorch and JAX count only if the result is their own
    array, unless nothing else works. Raise `InputError`, with each error, if all fail.
    """
    frameworks = ["jax", "numpy", "list"]
    if arrays.torch() is not None:
        frameworks.insert(0, "torch")
    found: dict[str, _Caller] = {}
    errors: dict[str, Exception] = {}
    for array_kind in (
        _ArrayKind(name, flags) for name in frameworks for flags in (np.float32, bool)
    ):
        if array_kind.framework not in found:
            try:
                if array_kind.owns(
                    (caller := _Caller(fn, names, array_kind)).first_result(arguments)
                ):
                    found[array_kind.framework] = caller
            except Exception as error:
                errors.setdefault(array_kind.framework, error)
    if not found and not errors.keys() >= set(frameworks):  # it returns a plain number
        name = next(name for name in frameworks if name not in errors)
        return [_Caller(fn, names, _ArrayKind(name, np.float32))]
    if not found:
        shapes = ", ".join(f"{name} {list(np.shape(arguments[name]))}" for name in names.values())
        causes = "".join(f"\n  {name}: {type(e).__name__}: {e}" for name, e in errors.items())
        raise InputError(
            f"The function failed on every kind of array, with shapes {shapes}. If it wants an "
            f"axis for environments, call it on x[:, None] of each.{causes}"
        ) from errors[frameworks[0]]
    return list(found.values())


Case = dict[str, Any]
Convention = Mapping[str, Any]

_SIZES = (1, 2, 3, 7)
_CASES_PER_SIZE = 16
_GRADIENT_CASES = 4


class Mistake(NamedTuple):
    what: str
    fix: str


BROADCAST = Mistake("[B, 1] against [B] broadcasts to [B, B]", "Give every term the shape [B].")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Formula:
    """An RL formula that users implement, with its reference and its known mistakes.

    Attributes:
        draw: Draws a random test case of a given size, for a function with the given arguments.
        views: For each argument on offer, a function that computes it from a case.
        needs: Groups of arguments. The user's function has to take one of each group.
        reference: Computes the answer with purerl's own function, or None if the case does not
            apply.
        with_mistakes: Computes the answer in NumPy, with the named `mistakes` made on purpose.
        conventions: Keywords for those two functions, one set for each correct convention.
        trained: For each argument that carries a gradient, a function that puts it in a case.
        constants: The arguments that no gradient should reach.
        scalar: Whether the answer is a mean over rows.
        unchecked: Returns notes on what cannot be checked with only the given arguments.
    """

    id: str
    name: str
    definition: str
    draw: Callable[[np.random.Generator, int, Collection[str]], Case]
    views: Mapping[str, Callable[[Case], Any]]
    needs: Sequence[Sequence[str]]
    reference: Callable[..., Any]
    with_mistakes: Callable[..., Any]
    mistakes: Mapping[str, Mistake]
    conventions: Sequence[Convention] = ({},)
    trained: Mapping[str, Callable[[Case, Any], Case]] = dataclasses.field(default_factory=dict)
    constants: Sequence[str] = ()
    scalar: bool = False
    unchecked: Callable[[Collection[str]], list[str]] = lambda asked: []


def _as_sentence(words: str) -> str:
    """Add a full stop, and capitalise the first letter unless it is a Greek symbol."""
    return f"{words[0].upper() if words[0].isascii() else words[0]}{words[1:]}."


def fields(*names: str) -> dict[str, Callable[[Case], Any]]:
    """Return, for each name, a function that reads that entry from a test case."""
    return {name: lambda case, name=name: case[name] for name in names}  # type: ignore[misc]


def agree(answer: Any, right: Any) -> bool:
    """Return whether `answer` is within 0.1% + 1e-4 of `right`, ignoring axes of size 1.

    A `right` of None accepts any answer. Otherwise an exception never agrees, and two NaNs do.
    """
    if right is None:
        return True
    if isinstance(answer, Exception) or np.squeeze(answer).shape != np.squeeze(right).shape:
        return False
    return np.allclose(np.squeeze(answer), np.squeeze(right), 1e-3, 1e-4, equal_nan=True)


def check_formula(
    formula: Formula,
    fn: Callable[..., Any],
    fixed: Mapping[str, Any],
    attached: Collection[str] = (),
) -> Diagnosis:
    """Compare `fn` with `formula` on 64 random cases, and return the diagnosis.

    Any correct convention passes. Wrong values give a finding with a simplified case and the known
    mistake that explains them; right ones have their gradients checked too.

    Args:
        fixed: Constants such as `gamma` that `fn` has built in. Entries of None are ignored.
        attached: The arguments that the user's program does not detach before the call.
    """
    names = match_parameters(fn, formula.views)
    fixed = {name: value for name, value in fixed.items() if value is not None}
    if names.get("next_value") == "last_value":  # the name may also mean `next_values`
        with contextlib.suppress(InputError):
            if diagnosis := _check_with_names(
                formula, fn, names | {"next_value": "next_values"}, fixed, attached
            ):
                return diagnosis
    return _check_with_names(formula, fn, names, fixed, attached)


def _check_with_names(
    formula: Formula,
    fn: Callable[..., Any],
    names: Mapping[str, str],
    fixed: Mapping[str, Any],
    attached: Collection[str],
) -> Diagnosis:
    asked = {*names.values(), *fixed}
    for group in formula.needs:
        if not asked & set(group):
            is_keyword = group[0] in ("gamma", "lam", "clip_range")
            own = f", or pass its own value as {group[0]}=" if is_keyword else ""
            raise InputError(f"The function has to take {' or '.join(group)}{own}.")
    attached = [attached] if isinstance(attached, str) else attached
    for name in attached:
        if name not in (known := asked & set(formula.constants)):
            raise InputError(
                f"attached: '{name}' is not a constant of this function.{suggest(name, known)}"
            )
    random = np.random.default_rng(0)
    sizes = np.repeat(_SIZES, _CASES_PER_SIZE).tolist()
    cases = [formula.draw(random, size, asked) | dict(fixed) for size in sizes]
    with jax.default_device(jax.devices("cpu")[0]), np.errstate(all="ignore"):
        comparisons = []
        callers = _working_callers(fn, names, _arguments(formula, names, cases[-1]))
        for caller in callers:
            comparisons.append(comparison := _Comparison(formula, caller, cases))
            if not comparison.failures:
                findings, notes = comparison.gradients(attached)
                if findings and _copies_inputs(caller, callers, findings):
                    findings, notes = (
                        [],
                        ["Gradients: the function copies the tensors it is given."],
                    )
                return Diagnosis(formula.name, findings, formula.unchecked(asked) + notes)
        left = [p for p in inspect.signature(fn).parameters.values() if p.name not in names]
        notes = [f"Other values of {p}, which is not an argument of this check." for p in left]
        return Diagnosis(formula.name, [comparisons[0].finding()], formula.unchecked(asked) + notes)


def _copies_inputs(caller: _Caller, callers: list[_Caller], findings: list[Finding]) -> bool:
    """Return whether the faulty PyTorch gradients are all 0 and the function takes NumPy too.

    That suggests that it only copies its inputs, with `torch.tensor(x)`.
    """
    takes_numpy = any(each.array_kind.framework == "numpy" for each in callers)
    cut = all(finding.message.endswith("is zero.") for finding in findings)
    return caller.array_kind.framework == "torch" and takes_numpy and cut


def _arguments(formula: Formula, names: Mapping[str, str], case: Case) -> dict[str, Any]:
    return {name: formula.views[name](case) for name in names.values()}


class _Comparison:
    """A function's answers to the test cases, judged by the convention that fits them best."""

    def __init__(self, formula: Formula, caller: _Caller, cases: list[Case]) -> None:
        self._formula, self._caller, self._cases = formula, caller, cases
        self._answers = [self._answer(case) for case in cases]
        scored = []
        for convention in formula.conventions:
            scored.append((self._failures(convention), convention))
            if not scored[-1][0]:
                break
        self.failures, self._convention = min(scored, key=lambda pair: len(pair[0]))

    def finding(self) -> Finding:
        formula, (mistakes, convention) = self._formula, self._explain()
        case = self._shrink(self._failures(convention)[0], convention)
        arguments = _arguments(formula, self._caller.names, case)
        answer = self._answer(case)
        given = (
            f"raises {answer!r}"
            if isinstance(answer, Exception)
            else f"gives {format_numbers(answer)}"
        )
        right = format_numbers(formula.reference(case, **convention))
        inputs = ", ".join(f"{name}={format_numbers(value)}" for name, value in arguments.items())
        evidence = f"For {inputs}\nyour function {given}, and the right answer is {right}."
        if not mistakes:
            return Finding(
                formula.id,
                f"The function does not compute {formula.name}.",
                evidence,
                "It matches none of the known mistakes.",
                f"Work the case above by hand. {formula.definition}",
            )
        what = ", and ".join(mistake.what for mistake in mistakes)
        return Finding(
            formula.id,
            _as_sentence(what),
            evidence,
            f"Exactly that reproduces your function's answer in all {len(self._cases)} cases."
            if formula.scalar or mistakes != [BROADCAST]
            else "The answer has that shape.",
            " ".join(mistake.fix for mistake in mistakes),
        )

    def gradients(self, attached: Collection[str]) -> tuple[list[Finding], list[str]]:
        formula, findings, notes = self._formula, list[Finding](), list[str]()
        for name in self._caller.names.values():
            if name not in (*formula.trained, *formula.constants):
                continue
            for case in self._cases[-_GRADIENT_CASES:]:
                arguments = _arguments(formula, self._caller.names, case)
                found = self._caller.gradient(arguments, name, formula.scalar)
                if found is None:
                    return findings, ["Gradients: the function is not in PyTorch or JAX."]
                right = self._right_gradient(case, name, arguments[name])
                if agree(found, right):
                    continue
                if name in formula.trained or name in attached:
                    findings.append(_gradient_finding(name, found, right, name in attached))
                else:
                    notes.append(
                        f"Whether {name} is detached before the call. A gradient does flow into "
                        f"it, so if it is not, pass attached=['{name}']."
                    )
                break
        return findings, notes

    def _right_gradient(self, case: Case, name: str, value: np.ndarray) -> np.ndarray:
        if (put := self._formula.trained.get(name)) is None:
            return np.zeros(value.shape)

        def total(value: jax.Array) -> jax.Array:
            return self._formula.reference(case | put(case, value), **self._convention).sum()

        return to_numpy(jax.grad(total)(value.astype(np.float32)))

    def _answer(self, case: Case) -> np.ndarray | Exception:
        try:
            answer = to_numpy(
                self._caller.first_result(_arguments(self._formula, self._caller.names, case))
            )
        except Exception as error:
            return error
        return np.asarray(answer.mean()) if self._formula.scalar else answer

    def _failures(self, convention: Convention) -> list[Case]:
        pairs = zip(self._cases, self._answers, strict=True)
        return [
            c for c, answer in pairs if not agree(answer, self._formula.reference(c, **convention))
        ]

    def _explain(self) -> tuple[list[Mistake], Convention]:
        """Return the one or two known mistakes that reproduce all answers, and their convention.

        Failing that, the list has `BROADCAST` if the last answer is `[B, B]`, or else is empty.
        """
        formula = self._formula
        pairs = list(zip(self._cases, self._answers, strict=True))[::-1]
        for count in (1, 2):
            for made in itertools.combinations(formula.mistakes, count):
                for convention in formula.conventions:
                    if all(
                        agree(a, formula.with_mistakes(case, made, **convention))
                        for case, a in pairs
                    ):
                        return [formula.mistakes[name] for name in made], convention
        size = len(self._cases[-1].get("rewards", ()))
        if getattr(self._answers[-1], "shape", None) == (size, size):
            return [BROADCAST], self._convention
        return [], self._convention

    def _shrink(self, case: Case, convention: Convention) -> Case:
        """Return a failing case with each float entry set to 1, or else 0, where it still fails."""
        for name, index in _float_entries(case):
            for plain in (1, 0):
                if case[name][index] == plain:
                    break
                simpler = case | {name: case[name].copy()}
                simpler[name][index] = plain
                if not agree(self._answer(simpler), self._formula.reference(simpler, **convention)):
                    case = simpler
                    break
        return case


def _float_entries(case: Case) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, value in case.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            yield from ((name, index) for index in np.ndindex(value.shape))


def _gradient_finding(name: str, found: np.ndarray, right: np.ndarray, constant: bool) -> Finding:
    evidence = (
        f"The gradient with respect to {name} is {format_numbers(found)}, and should be "
        f"{format_numbers(right)}."
    )
    if constant:
        return Finding(
            "gradient-into-targets",
            f"A gradient flows into {name}, which should be a constant of the loss.",
            evidence,
            "It comes from a network, and is not detached.",
            f"Detach {name}, or wrap it in jax.lax.stop_gradient.",
        )
    return Finding(
        "wrong-gradient",
        f"The value is right, but the gradient for {name} is {'wrong' if found.any() else 'zero'}.",
        evidence,
        f"Part of the computation from {name} to the result is detached, or leaves the framework.",
        "Look for detach(), no_grad, stop_gradient, .item() or a tensor rebuilt from numbers.",
    )


_SAMPLER = "the prioritised sampler"
_SAMPLER_ARGUMENTS = ("priorities", "alpha", "beta", "size", "old_alpha")
_DRAWS = 6_000
_SIGMAS = 6  # a right sampler strays this far about once in ten million checks
_PRIORITIES = ([1, 4], [1, 2, 3, 4], [9, 1, 4, 1, 6], [1000, 2000, 3000, 4000])

_PROBABILITY_FIX = "Draw row i with probability pᵢ^α / Σ p^α."
_WEIGHT_FIX = "A row's weight is (N Pᵢ)^−β, divided by the largest weight."
_PROBABILITY_MISTAKES: dict[Mistake, Callable[[Case], np.ndarray]] = {
    Mistake("α has no effect", _PROBABILITY_FIX): lambda c: c["priorities"],
    Mistake(
        "priorities keep whatever α held when they were stored",
        "Store them raw, and raise them to the present α when sampling or whenever it moves.",
    ): lambda c: c["priorities"] ** c["old_alpha"],
    Mistake("α is applied twice", _PROBABILITY_FIX): lambda c: (
        c["priorities"] ** (c["alpha"] * c["old_alpha"])
    ),
    Mistake("the priorities have no effect", _PROBABILITY_FIX): lambda c: c["priorities"] ** 0,
    Mistake("small priorities are favoured", _PROBABILITY_FIX): lambda c: (
        c["priorities"] ** -c["alpha"]
    ),
    Mistake("each draw lands one row late", _PROBABILITY_FIX): lambda c: np.roll(
        _probabilities(c), 1
    ),
    Mistake("each draw lands one row early", _PROBABILITY_FIX): lambda c: np.roll(
        _probabilities(c), -1
    ),
}
_WEIGHT_MISTAKES: dict[Mistake, Callable[[Case], np.ndarray]] = {
    Mistake("the weights are all equal", _WEIGHT_FIX): lambda c: _probabilities(c) ** 0,
    Mistake("the weights have the exponent +β", _WEIGHT_FIX): lambda c: (
        _probabilities(c) ** c["beta"]
    ),
    Mistake("β has no effect", _WEIGHT_FIX): lambda c: 1 / _probabilities(c),
    Mistake("the weights leave out α", _WEIGHT_FIX): lambda c: c["priorities"] ** -c["beta"],
}


def check_sampler(fn: Callable[..., Any], fixed: Mapping[str, Any]) -> Diagnosis:
    """Check a prioritised sampler's frequencies and importance weights (Schaul et al., 2016).

    It draws 6,000 rows for each of several cases, and reports the first fault. `fixed` has the α
    and β that `fn` has built in. Weights are judged only if `fn` returns them and β is known.
    """
    names = match_parameters(fn, _SAMPLER_ARGUMENTS)
    fixed = {name: value for name, value in fixed.items() if value is not None}
    for name in ("priorities", "size", "alpha"):
        if name not in (*names.values(), *fixed):
            raise InputError(f"The function has to take {name}.")
    scheduled = "old_alpha" in names.values()
    cases = [case | fixed for case in _sampler_cases(scheduled)]
    cases = cases if scheduled else [case | {"old_alpha": case["alpha"]} for case in cases]
    with jax.default_device(jax.devices("cpu")[0]):
        callers = _working_callers(fn, names, cases[0])
        caller = next(
            (each for each in callers if each.array_kind.framework == "numpy"), callers[0]
        )
        draws = [_sample_rows(caller, case) for case in cases]
        weighted = draws[0][1] is not None and "beta" in (*names.values(), *fixed)
        finding = _check_frequencies(cases, [found for found, _ in draws])
        if not finding and weighted:
            finding = _check_weights(cases, [weights for _, weights in draws])
    skipped = [] if scheduled else ["A scheduled α: the function takes no old_alpha."]
    if not weighted:
        skipped.append("Weights: the function does not take beta and return them.")
    return Diagnosis(_SAMPLER, [finding], skipped)


def _sampler_cases(scheduled: bool) -> Iterator[Case]:
    exponents = [(1.0, 1.0, 1.0), (0.5, 0.5, 0.8)] + [(0.0, 1.0, 1.0)] * scheduled
    for priorities in _PRIORITIES:
        for alpha, old_alpha, beta in exponents:
            numbers = {"alpha": alpha, "old_alpha": old_alpha, "beta": beta}
            yield {"priorities": np.array(priorities, float), "size": len(priorities), **numbers}


def _probabilities(case: Case) -> np.ndarray:
    mass = to_numpy(Priorities.create(case["priorities"], case["alpha"]).sums[0]).reshape(-1)
    return mass[: len(case["priorities"])] / mass.sum()


def _sample_rows(caller: _Caller, case: Case) -> tuple[np.ndarray, Any]:
    """Draw 6,000 rows, and return each row's frequency, and the rows' weights or None.

    A row that is never drawn has the weight NaN. A sampler that fails raises `InputError`.
    """
    try:
        result = caller.call(case | {"size": _DRAWS})
    except Exception as error:
        raise InputError(
            f"The function failed to draw {_DRAWS:,} times from {len(case['priorities'])} rows "
            f"({error}). If it draws without replacement, let the lambda draw one row at a time."
        ) from error
    rows, *rest = result if isinstance(result, tuple) or len(result) == 2 else (result,)
    rows, count = to_numpy(rows, int).reshape(-1), len(case["priorities"])
    if len(rows) != _DRAWS:
        raise InputError(f"The function should return {_DRAWS} row numbers, not {len(rows)}.")
    frequencies = (rows[:, None] == np.arange(count)).mean(axis=0)
    if not rest:
        return frequencies, None
    weights, inside = np.full(count, np.nan), (rows >= 0) & (rows < count)
    weights[rows[inside]] = to_numpy(rest[0]).reshape(-1)[inside]
    return frequencies, weights


def _frequencies_match(frequencies: np.ndarray, mass: np.ndarray) -> bool:
    """Return whether 6,000 draws' frequencies are all within 6 standard errors of `mass` / sum."""
    share = mass / mass.sum()
    return bool((abs(frequencies - share) <= _SIGMAS * np.sqrt(share * (1 - share) / _DRAWS)).all())


def _check_frequencies(cases: list[Case], found: list[np.ndarray]) -> Finding | None:
    pairs = list(zip(cases, found, strict=True))
    for case, frequencies in pairs:
        if not _frequencies_match(frequencies, _probabilities(case)):
            known = (
                m
                for m, mass in _PROBABILITY_MISTAKES.items()
                if all(_frequencies_match(f, mass(c)) for c, f in pairs)
            )
            mistake = next(
                known, Mistake("rows are not drawn by their priorities", _PROBABILITY_FIX)
            )
            seen = f"rows were drawn with frequencies {format_numbers(frequencies.round(2))}"
            return _sampler_finding(mistake, case, seen, _probabilities(case).round(2))
    return None


def _check_weights(cases: list[Case], found: list[np.ndarray]) -> Finding | None:
    def alike(weights: np.ndarray, other: np.ndarray) -> bool:
        # Loosely, since many add a small offset to each priority.
        return np.allclose(weights / weights.max(), other / other.max(), rtol=0.02)

    pairs = list(zip(cases, found, strict=True))
    for case, weights in pairs:
        right = to_numpy(importance_weights(jax.numpy.array(_probabilities(case)), case["beta"]))
        if not alike(weights, right):
            known = (
                m
                for m, made in _WEIGHT_MISTAKES.items()
                if all(alike(w, made(c)) for c, w in pairs)
            )
            mistake = next(known, Mistake("the importance weights are wrong", _WEIGHT_FIX))
        elif not (agree(weights, right) or 0.2 < weights.mean() < 5):
            mistake = Mistake("the weights' scale follows that of the priorities", _WEIGHT_FIX)
        else:
            continue
        return _sampler_finding(
            mistake, case, f"the rows' weights are {format_numbers(weights)}", right
        )
    return None


def _sampler_finding(mistake: Mistake, case: Case, seen: str, right: np.ndarray) -> Finding:
    given = ", ".join(
        f"{name}={format_numbers(case[name])}" for name in ("priorities", "alpha", "beta")
    )
    if case["old_alpha"] != case["alpha"]:
        given += f", old_alpha={format_numbers(case['old_alpha'])}"
    known = mistake in _PROBABILITY_MISTAKES or mistake in _WEIGHT_MISTAKES
    return Finding(
        "wrong-sampling",
        _as_sentence(mistake.what),
        f"For {given}\n{seen}, and the right answer is {format_numbers(right)}.",
        "That mistake gives your answer in every case."
        if known
        else "It matches no known mistake.",
        mistake.fix,
    )
