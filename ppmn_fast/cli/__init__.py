"""The `ppmn` command."""

import gc
import os
import sys
from collections.abc import Sequence

from ppmn_fast.cli.parser import parser
from ppmn_fast.cli.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = vars(parser(arguments).parse_args(arguments))
    gc.set_threshold(100_000)  # importing torch otherwise spends a third of its time on collecting nothing
    try:
        from ppmn_fast.cli import commands  # after parsing, so that --help does not wait for torch

        return commands.run(**options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        print(f"ppmn: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        advice = {
            "train": "; go on with --resume",
            "reproduce": "; run it again to go on",
            "index": "; run it again to go on",
        }
        print(f"\nppmn: interrupted{advice.get(options['command'], '')}", file=sys.stderr)
        return 130
