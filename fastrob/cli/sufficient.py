"""`fastrob sufficient`: for each input, the features that keep its prediction, and whether that is proved."""

from collections import Counter
from pathlib import Path

from fastrob.cli.job import Job
from fastrob.cli.results import Results, Row, checked_runner, first_cells, written
from fastrob.proofs.prover import checked_time_limit
from fastrob.proofs.sufficiency import checked_radius, smallest_sets
from fastrob.study.runner import Part

_FILES = ("sets.csv", "sets.npy")
# A spreadsheet's cell holds 32,767 characters. The array has every feature.
_MOST_LISTED = 200


def find_sets(
    job: Job,
    out: Path,
    pictures: int,
    overwrite: bool,
    radius: float,
    budget: int | None,
    time_limit: float | None,
) -> None:
    question = checked_radius(radius), budget, checked_time_limit(time_limit)
    results = Results(out, pictures, overwrite, _FILES, "set")
    results.check(job.data)
    loaded = job.load()
    runner = checked_runner(loaded)

    with results.staging() as staging:

        def work(part: Part) -> list[Row]:
            found = smallest_sets(part.problem, *question)
            results.save(staging, part, found.mask, found)
            rows = first_cells(found.explanation, part, loaded)
            for row, features, reason in zip(rows, found.features(), found.reasons, strict=True):
                listed = written(found.explanation, features[:_MOST_LISTED])
                listed += ["..."] * (len(features) > _MOST_LISTED)
                row |= {"size": len(features), "proved": reason is None, "why not": reason or ""}
                row["held"] = " | ".join(listed)
            return rows

        table = [row for rows in runner.run(work, "sufficient").values() for row in rows]
        if runner.peers.rank == 0:
            results.publish(staging, len(runner.parts), table)
            results.announce(table, list(map(_summary, table)))
            for reason, count in Counter(row["why not"] for row in table).most_common():
                print(f"{count:,} of {len(table):,} {f'not proved: {reason}' if reason else 'proved'}")


def _summary(row: Row) -> list[str]:
    state = f"{row['size']:,} held, {'proved' if row['proved'] else 'not proved'}"
    return [state, row["held"]] if row["held"] else [state]
