"""The error of the latest scheduled build, which is kept until a build succeeds."""

from datetime import UTC, datetime
from pathlib import Path

import msgspec

from limner.common.filesystem import replace_atomically
from limner.common.i18n import Message, Text
from limner.common.i18n.serialization import decode_document, encode_document


class BuildFailure(msgspec.Struct, frozen=True):
    """A failed scheduled build. Each `name=` is the field's name in the stored file and in JSON output.

    Attributes:
        failed_at: When the build failed.
        error: The cause, with any hint.
        failure_count: The number of scheduled builds that have failed since the last successful build.
    """

    failed_at: datetime = msgspec.field(name="failed_at")
    error: Text = msgspec.field(name="error")
    failure_count: int = msgspec.field(name="failures")

    def describe(self) -> Text:
        """Return the time and the error as a sentence."""
        time_text = f"{self.failed_at.astimezone():%Y-%m-%d %H:%M %z}"
        return Message("The scheduled build at {time} failed: {cause}", time=time_text, cause=self.error)


class BuildFailureFile:
    """The file `build-failure.json` of a workspace."""

    def __init__(self, workspace_path: Path) -> None:
        self.path = workspace_path / "build-failure.json"

    def read_failure(self) -> BuildFailure | None:
        """Return the latest failure, or None if a build has succeeded since."""
        try:
            return decode_document(self.path.read_bytes(), BuildFailure)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def record_failure(self, error: Text) -> None:
        """Store `error` as the latest failure."""
        previous_failure = self.read_failure()
        failure_count = previous_failure.failure_count + 1 if previous_failure else 1
        with replace_atomically(self.path, is_private=True) as temporary_path:
            temporary_path.write_bytes(encode_document(BuildFailure(datetime.now(UTC), error, failure_count)))

    def clear_failure(self) -> None:
        """Delete the stored failure, if there is one."""
        self.path.unlink(missing_ok=True)
