"""Signed scores against their magnitudes, for each baseline that has a sign, on the tuning network."""

from dataclasses import replace

from benchmarks import record, verdict
from benchmarks.paper import common


def main() -> None:
    experiment = common.Experiment(common.parser(__doc__, digits=10).parse_args(), "tune")
    signed = experiment.signed("IG", "SHAP", "LOO", "EG", *experiment.noise_baselines)
    entries = {
        f"{title} {magnitude}": verdict.everywhere(replace(recipe, magnitude=magnitude))
        for title, recipe in signed.items()
        for magnitude in (False, True)
    }
    verdicts = experiment.run.judge(entries)
    rows = [
        [
            title,
            *(
                common.tenths(one[f"{title} True"].mild_auc - one[f"{title} False"].mild_auc)
                for one in verdicts.values()
            ),
        ]
        for title in signed
    ]
    table = record.table(["method", *map(verdict.direction, verdicts)], rows)
    experiment.report("conventions", f"The AUC by magnitude, less that of the signed scores.\n\n{table}")


if __name__ == "__main__":
    main()
