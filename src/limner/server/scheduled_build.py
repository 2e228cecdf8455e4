"""The subprocess of a scheduled build. If the build fails, its last line of output is the error, as JSON."""

import sys
import traceback
from pathlib import Path

from limner.common.i18n import Message, Text, Verbatim, join_lines
from limner.common.i18n.serialization import serialize_text
from limner.errors import LimnerError
from limner.pipeline.build import build_snapshot, rebuild_snapshot
from limner.pipeline.erasure import complete_pending_erasures
from limner.storage.database import encode_json
from limner.storage.directory import WorkspaceDirectory


def run_scheduled_build(directory: WorkspaceDirectory) -> Text | None:
    """Build unless another process did so while this one waited for the write lock. Return the error, if any.

    The first line of the error is meant for the service's log, so it has no message of an unexpected exception.
    """
    try:
        with directory.acquire_write_lock():
            complete_pending_erasures(directory)
            snapshot = directory.snapshots.get_current()
            if snapshot and not snapshot.is_intact():
                rebuild_snapshot(directory, directory.config)
            elif directory.has_unbuilt_changes():
                build_snapshot(directory, directory.config, explicit_as_of=None)
    except LimnerError as error:
        return error.description
    except OSError as error:
        return Verbatim(str(error))
    except Exception as error:
        summary = Message("The build raised an unexpected {type}.", type=type(error).__name__)
        return join_lines(summary, Verbatim(traceback.format_exc()))
    return None


if __name__ == "__main__":
    if build_error := run_scheduled_build(WorkspaceDirectory(Path(sys.argv[1]))):
        sys.stdout.flush()
        sys.stdout.buffer.write(f"\n{encode_json(serialize_text(build_error))}".encode())
        sys.exit(1)
