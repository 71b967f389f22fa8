"""`report.html` for a run or a comparison: one file that opens offline."""

from collections.abc import Sequence
from pathlib import Path

from subspace_fl.common.errors import UserError
from subspace_fl.report.comparison import MANIFEST, Comparison
from subspace_fl.report.table import check_columns
from subspace_fl.runs.folder import RunFolder


def write_report(folder: Path, columns: Sequence[str] = ()) -> Path:
    subject = Comparison(folder) if (folder / MANIFEST).exists() else RunFolder.open(folder)
    if isinstance(subject, Comparison):
        subject.columns = check_columns(columns) or subject.columns
    elif columns:
        raise UserError("--columns is for a comparison's table, and this is one run.")
    from subspace_fl.report import contents

    if isinstance(subject, Comparison):
        return contents.for_comparison(subject)
    return contents.for_run(subject)
