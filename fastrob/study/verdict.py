"""What a comparison shows, in sentences that claim no more than the tests allow."""

from collections.abc import Iterable
from itertools import combinations

from fastrob.criteria import ROBUSTNESS_CRITERIA
from fastrob.study.findings import Findings, direction

_AGAINST_CONTROL = {
    1: ("beats", "beat"),
    0: ("cannot be told apart from", "cannot be told apart from"),
    -1: ("is worse than", "are worse than"),
}


def verdict(findings: Findings) -> list[str]:
    on_each = [
        f"{criterion.capitalize()} ({direction(criterion)}): {on_criterion(findings, criterion)}"
        for criterion in findings.criteria
    ]
    return [headline(findings), *on_each, *cautions(findings)]


def headline(findings: Findings) -> str:
    standings = findings.standings
    if findings.inputs < (needed := findings.inputs_needed):
        return (
            f"The methods cannot be told apart on {_inputs(findings.inputs)}: "
            f"testing {len(findings.methods)} methods takes at least {needed}."
        )
    if not any(pair.distinct for standing in standings.values() for pair in standing.pairs):
        return f"The methods cannot be told apart on these {_inputs(findings.inputs)}."
    wins: dict[int, list[str]] = {}
    for criterion, standing in standings.items():
        if len(standing.leaders) == 1:
            wins.setdefault(standing.leaders[0], []).append(criterion)
    sentences = [f"{findings.methods[method]} is best on {_listed(won)}" for method, won in wins.items()]
    if undecided := [criterion for criterion, standing in standings.items() if len(standing.leaders) > 1]:
        sentences.append(f"{'no' if sentences else 'No'} single method is best on {_listed(undecided, 'or')}")
    return f"{_contradiction(findings)}{'; '.join(sentences)}."


def _contradiction(findings: Findings) -> str:
    """The first two methods that two criteria tell apart in opposite directions, if there are any."""
    beats = {
        criterion: [(pair.first, pair.second) for pair in standing.pairs if pair.distinct]
        for criterion, standing in findings.standings.items()
    }
    for one, other in combinations(beats, 2):
        for first, second in beats[one]:
            if (second, first) in beats[other]:
                winner, loser = findings.methods[first], findings.methods[second]
                return (
                    f"The criteria contradict each other: {winner} beats {loser} on {one}, but loses to it "
                    f"on {other}. "
                )
    return ""


def on_criterion(findings: Findings, criterion: str) -> str:
    standing, names, random = findings.standings[criterion], findings.methods, findings.random
    best, *level = standing.leaders
    if findings.inputs < findings.inputs_needed:
        return f"{names[best]} has the best mean, which may be chance."
    sentences = [
        f"{names[best]} has the best mean, but cannot be told apart from "
        f"{_listed((names[i] for i in level), 'or')}."
        if level
        else f"{names[best]} beats every other method."
    ]
    controls = findings.controls[criterion]
    if best != random:
        # A smooth map is held to its control instead.
        against = {
            pair.first + pair.second - random: pair
            for pair in standing.pairs
            if random in (pair.first, pair.second)
        }
        against = {method: pair for method, pair in against.items() if method not in (best, *controls)}
        like = [method for method, pair in against.items() if not pair.distinct]
        worse = [method for method, pair in against.items() if pair.distinct and pair.first == random]
        sentences += _said(names, like, "cannot be told apart from a random ranking")
        sentences += _said(names, worse, "is worse than a random ranking", "are worse than a random ranking")
    for sign, (one, several) in _AGAINST_CONTROL.items():
        methods = [method for method, control in controls.items() if control.sign == sign]
        maps = "own maps of other inputs"
        sentences += _said(names, methods, f"{one} its {maps}", f"{several} their {maps}")
    return " ".join(sentences)


def _said(names: list[str], methods: list[int], of_one: str, of_several: str | None = None) -> list[str]:
    """A sentence about these methods, if there are any."""
    if not methods:
        return []
    return [f"{_listed(names[i] for i in methods)} {of_one if len(methods) == 1 else of_several or of_one}."]


def cautions(findings: Findings) -> list[str]:
    names, lines = findings.methods, []
    if findings.inputs < (wanted := findings.manifest["data"]["inputs"]):
        lines.append(f"This run is unfinished: it covers {findings.inputs:,} of {_inputs(wanted)}.")
    for criterion, standing in findings.standings.items():
        if not standing.capped.any():
            continue
        shaky = [
            f"{names[pair.first]} and {names[pair.second]}"
            for pair in standing.pairs
            if not pair.survives_caps
        ]
        order = (
            f"The order of {', and of '.join(shaky)} depends on the cap."
            if shaky
            else "The order is the same under three other caps."
        )
        lines.append(
            f"On {criterion}, no flip was found at {percent(standing.capped.mean())} of the points, "
            f"which count as a cap. {order}"
        )
    if findings.manifest["settings"].get("contrast") is not None:
        blind = [
            i for i, one in enumerate(findings.manifest["methods"].values()) if one.get("ignores_contrast")
        ]
        unaware = "judged with the contrast, but made without it"
        lines += _said(names, blind, f"is {unaware}", f"are {unaware}")
    optimisers = [label for label, method in findings.manifest["methods"].items() if any(method["goals"])]
    if optimisers and set(findings.criteria) & set(ROBUSTNESS_CRITERIA):
        others = [criterion for criterion in findings.criteria if criterion not in ROBUSTNESS_CRITERIA]
        advice = (
            f"Read {_listed(others)} beside them"
            if others
            else "Add insertion and deletion to the criteria, as a check"
        )
        verb = "optimises" if len(optimisers) == 1 else "optimise"
        lines.append(
            f"{_listed(optimisers)} {verb} the robustness criteria, so a lead on necessity or sufficiency is "
            f"expected. {advice}."
        )
    return lines


def percent(share: float) -> str:
    """Never rounds some to none, or nearly all to all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _inputs(count: int) -> str:
    return "1 input" if count == 1 else f"{count:,} inputs"


def _listed(words: Iterable[str], joint: str = "and") -> str:
    *most, last = words
    return f"{', '.join(most)} {joint} {last}" if most else last
