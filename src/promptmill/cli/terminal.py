"""Writing to a terminal, where a user's text must stay text."""

import logging
import sys

from tqdm import tqdm

from promptmill.terminal_text import escape_controls


def say(text: str) -> None:
    print(escape_controls(text))


class StandardErrorHandler(logging.Handler):
    """Puts each line above the progress bar, if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(escape_controls(record.getMessage()), sys.stderr)
