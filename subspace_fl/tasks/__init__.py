"""One file per task: how a row becomes tokens, and what its loss and metric are."""

from subspace_fl.tasks.base import Task
from subspace_fl.tasks.classification import Classification
from subspace_fl.tasks.instruction import Instruction
from subspace_fl.tasks.multiple_choice import MultipleChoice

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multiple-choice": MultipleChoice,
    "instruction": Instruction,
}
