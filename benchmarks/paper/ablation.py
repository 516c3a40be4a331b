"""Greedy, one-step Banzhaf and Greedy-AS by the paper's regression, against the dual estimator."""

import fastrob as fr
from benchmarks import verdict
from benchmarks.paper import common


def main() -> None:
    parser = common.parser(__doc__, digits=5)
    parser.add_argument("--subsets", type=int, default=5000, help="per regression (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=9, help="of the paper's methods (default: %(default)s)")
    parser.add_argument(
        "--effort", type=float, help="of the search on each subset (default: the methods' own)"
    )
    arguments = parser.parse_args()
    experiment = common.Experiment(arguments)
    solver = {"solver": fr.Search(arguments.effort)} if arguments.effort else {}
    regression = {**solver, "estimator": "regression", "subsets": arguments.subsets}
    entries = {
        "Grad": experiment.baselines["Grad"],
        "Greedy": verdict.optimised("greedy", rounds=arguments.rounds, **solver),
        "One-step Banzhaf": verdict.optimised("banzhaf", subsets=arguments.subsets, **solver),
        "Regression Greedy-AS": verdict.optimised("greedy-as", rounds=arguments.rounds, **regression),
        "Greedy-AS": experiment.greedy_as,
    }
    verdicts = experiment.run.judge(entries, verdict.CRITERIA[:2])
    figure = verdict.curves(verdicts)
    figure.set_label("Mean curves of the Greedy family")
    experiment.report("ablation", verdict.tables(verdicts), figure)


if __name__ == "__main__":
    main()
