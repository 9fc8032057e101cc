"""What the caller said about a table, and what had to be guessed."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    name: str | None
    header: bool | None
    doubts: list[str] = field(default_factory=list)

    def doubt(self, message: str) -> None:
        """Note a guess that could be wrong. Giving `header` settles every one."""
        if self.header is None:
            self.doubts.append(message)
