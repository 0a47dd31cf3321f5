"""The script that ``Simulator.run`` starts: make one call and record the outcome.

It is run by path and imports nothing of this package, so the process is as fresh
as the call needs it to be.
"""

import faulthandler
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle  # type: ignore[import-untyped, unused-ignore]


def _describe(error: BaseException) -> tuple[bytes | None, str]:
    text = "".join(traceback.format_exception(error))
    try:
        return cloudpickle.dumps(error), text
    except Exception:  # an error's own pickling may raise anything
        return None, text


def main(call: Path, outcome: Path) -> None:
    faulthandler.enable()
    with call.open("rb") as stream:
        sys.path[:] = pickle.load(stream)
        try:
            function, args = pickle.load(stream)
            record = cloudpickle.dumps((function(*args), None))
        except BaseException as error:  # It is raised again in the parent.
            record = pickle.dumps((None, _describe(error)))
    outcome.write_bytes(record)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
