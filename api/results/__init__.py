"""What the verbs return.

Each `Result` has the fields of its command's JSON, and `to_dict()` gives that document. `repr`
sums it up, and `print` or a notebook shows it as the command does.
"""

from packcall.results._benchmark import Benchmark, Failure
from packcall.results._choice import Choice
from packcall.results._comparison import OutputComparison, TimingComparison
from packcall.results._document import Result
from packcall.results._evaluation import Evaluation
from packcall.results._inspection import Inspection
from packcall.results._run import Run, Runs
from packcall.results._setup import Deployment, Diagnosis, SelfTest, Trial
from packcall.results._sweep import Sweep

__all__ = [
    "Benchmark",
    "Choice",
    "Deployment",
    "Diagnosis",
    "Evaluation",
    "Failure",
    "Inspection",
    "OutputComparison",
    "Result",
    "Run",
    "Runs",
    "SelfTest",
    "Sweep",
    "TimingComparison",
    "Trial",
]
