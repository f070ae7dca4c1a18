"""What the verbs return.

Each `Result` is plain data. It has the fields of its command's JSON, and `to_dict()` gives that
document. `repr` sums it up, and `print` or a notebook shows it as the command does.
"""

from packcall.results._benchmark import Benchmark, Failure
from packcall.results._comparison import OutputComparison, TimingComparison
from packcall.results._document import Result
from packcall.results._findings import Evaluation, Inspection, Run, Runs, SavedRecipe
from packcall.results._quantization import Quantization
from packcall.results._setup import Deployment, Diagnosis, SelfTest, Trial
from packcall.results._sweep import Choice, Sweep

__all__ = [
    "Benchmark",
    "Choice",
    "Deployment",
    "Diagnosis",
    "Evaluation",
    "Failure",
    "Inspection",
    "OutputComparison",
    "Quantization",
    "Result",
    "Run",
    "Runs",
    "SavedRecipe",
    "SelfTest",
    "Sweep",
    "TimingComparison",
    "Trial",
]
