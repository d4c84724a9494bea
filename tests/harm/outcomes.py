"""What came of a set-up, and the count of that over many seeds.

python -m tests.harm.outcomes FIRST_SEED COUNT [--test NAME]
"""

import argparse
import importlib
import sys
from collections import Counter
from typing import NamedTuple

# Each is a module beside this one with a function `run(seed) -> Outcome`. They import this one.
HARM_TESTS = {"estimators": "test_promise", "users-code": "test_users_code"}

RIGHT, WARNED, REFUSED, SILENT = RESULTS = "right", "warned and wrong", "refused", "silently wrong"


class Outcome(NamedTuple):
    """`ours` is one of `RESULTS`. `kind` names the stated limit that covers the set-up, if one does."""

    is_plain_right: bool
    ours: str
    kind: str | None = None
    detail: str = ""

    @property
    def is_harm(self):
        return self.is_plain_right and self.ours != RIGHT

    @property
    def fails(self):
        """Harm needs a stated limit. So does a silent wrong number, even if plain TorchRL has it too."""
        return (self.is_harm or self.ours == SILENT) and self.kind is None


class Tally:
    """The outcomes of `run` for `seeds`. A seed that raises is a failure, and has no outcome."""

    def __init__(self, run, seeds):
        self.outcomes, self.failures = [], {}
        for seed in seeds:
            try:
                outcome = run(seed)
            except Exception as error:
                self.failures[seed] = f"{type(error).__name__}: {error}"
                continue
            self.outcomes.append(outcome)
            if outcome.fails:
                self.failures[seed] = (
                    f"{outcome.ours}, and {_plain(outcome.is_plain_right)}: {outcome.detail}"
                )

    @property
    def share_of_harm(self):
        """Of the set-ups that plain TorchRL gets right, the share that we do not."""
        return sum(x.is_harm for x in self.outcomes) / sum(x.is_plain_right for x in self.outcomes)

    def __str__(self):
        counts = Counter((x.is_plain_right, x.ours) for x in self.outcomes)
        lines = [" " * 14 + "".join(f"{ours:>18}" for ours in RESULTS)]
        for plain in True, False:
            lines.append(_plain(plain) + "".join(f"{counts[plain, ours]:>18}" for ours in RESULTS))
        kinds = Counter((_plain(x.is_plain_right), x.kind, x.ours) for x in self.outcomes if x.kind)
        lines += [f"{n:>5}  {plain}, {kind}: {ours}" for (plain, kind, ours), n in sorted(kinds.items())]
        lines += [f"seed {seed} fails: {why}" for seed, why in self.failures.items()]
        return "\n".join([*lines, f"{len(self.failures)} failed"])


def _plain(is_right):
    return "plain is right" if is_right else "plain is wrong"


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Counts the outcomes of the harm tests over a run of seeds.")
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--test", choices=HARM_TESTS, help="run only this one")
    given = parser.parse_args(arguments)
    has_failed = False
    for name in [given.test] if given.test else HARM_TESTS:
        run = importlib.import_module(f".{HARM_TESTS[name]}", __package__).run
        tally = Tally(run, range(given.first_seed, given.first_seed + given.count))
        print(f"{name}, {given.count} seeds from {given.first_seed}\n{tally}")
        has_failed |= bool(tally.failures)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
