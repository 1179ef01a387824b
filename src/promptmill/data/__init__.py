"""Input files become rows with prompts, and result records become output files.

It knows no socket and no engine, and imports only the small modules at the top of the package.
"""

from promptmill.data.input import Input, InputRow
from promptmill.data.prompts.prompt_options import TASKS, PromptOptions
from promptmill.data.read.read_options import FORMATS, QUOTINGS, ReadOptions
from promptmill.data.read.text import read_small_file
from promptmill.data.storage import is_url
from promptmill.data.write.appender import Appender
from promptmill.data.write.layout import Flat, Layout
from promptmill.data.write.output import OutputFile, open_output, to_arrow
from promptmill.data.write.paths import (
    OUTPUT_FORMATS,
    OutputFormat,
    check_output,
    is_device,
    is_output_folder,
    names_in_folder,
    output_names,
    output_signature,
)

__all__ = [
    "FORMATS",
    "OUTPUT_FORMATS",
    "QUOTINGS",
    "TASKS",
    "Appender",
    "Flat",
    "Input",
    "InputRow",
    "Layout",
    "OutputFile",
    "OutputFormat",
    "PromptOptions",
    "ReadOptions",
    "check_output",
    "is_device",
    "is_output_folder",
    "is_url",
    "names_in_folder",
    "open_output",
    "output_names",
    "output_signature",
    "read_small_file",
    "to_arrow",
]
