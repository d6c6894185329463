"""An export, from top to bottom: choose, write into a hidden folder, publish, report."""

from __future__ import annotations

import shutil
import warnings
from concurrent.futures import Executor
from contextlib import closing
from pathlib import Path

from dcp_inspect.export.options import ExportOptions
from dcp_inspect.export.report import ExportReport
from dcp_inspect.export.selection.contents import ExportContents
from dcp_inspect.export.writers import dcp_folder, safetensors_files, torch_file
from dcp_inspect.export.writers.output import LayoutOutdated, Output
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import some
from dcp_inspect.writing.destination import destination_at, files_below, require_space

# Each fills the output's folder, and returns what to publish: that folder, or one file in it.
_WRITERS = {
    "safetensors": safetensors_files.write,
    "torch": torch_file.write,
    "dcp": dcp_folder.write,
}


class CastOverflowWarning(RuntimeWarning):
    """Exported values did not fit `dtype`."""


def export(reader: Reader, options: ExportOptions) -> ExportReport:
    executor = options.executor
    destination = destination_at(options.dest, list(reader.stores()), options.storage_options)
    contents = ExportContents(reader, options, executor)
    leftovers = destination.leftovers()
    with destination.work_folder() as work:
        require_space(work, sum(tensor.nbytes for tensor in contents.tensors()))
        output, finished = _write_what_reads(contents, work / "export", destination.name, executor)
        files = files_below(finished) if finished.is_dir() else {destination.name: finished}
        sizes = {name: file.stat().st_size for name, file in files.items()}
        destination.publish(finished, options.sync)
    # A script may never look at the report, and these values are wrong.
    overflowed = [key for key, count in output.overflows.items() if count]
    if overflowed:
        message = f"The cast to {options.cast_dtype} overflowed in {some(overflowed)}."
        warnings.warn(f"{message} See the report.", CastOverflowWarning, stacklevel=4)
    return ExportReport(contents, output, destination, sizes, leftovers)


def _write_what_reads(
    contents: ExportContents, folder: Path, name: str, executor: Executor | None
) -> tuple[Output, Path]:
    """A salvage writes twice only if it meets damage that the check did not show."""
    while True:
        folder.mkdir()
        try:
            with closing(Output(contents, folder, name, executor)) as output:
                return output, _WRITERS[contents.options.output_format](contents, output)
        except LayoutOutdated:
            shutil.rmtree(folder)
