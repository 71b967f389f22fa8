"""`report.html` for a run or a comparison: one file that opens offline."""

from pathlib import Path

from subspace_fl.report.comparison import MANIFEST, Comparison
from subspace_fl.runs.folder import RunFolder


def write_report(folder: Path) -> Path:
    subject = Comparison(folder) if (folder / MANIFEST).exists() else RunFolder.open(folder)
    from subspace_fl.report import contents

    if isinstance(subject, Comparison):
        return contents.for_comparison(subject)
    return contents.for_run(subject)
