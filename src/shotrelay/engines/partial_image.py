"""What a tool has written in a volume's directory at the receiver."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from shotrelay.agent.node import Run
from shotrelay.cancel import Cancel
from shotrelay.codes import Code
from shotrelay.errors import TemporaryError
from shotrelay.sites import Node
from shotrelay.text import printable

_NOT_THE_TOOLS = ("lease", "lock", "image.erofs")
_BLOCK = 512


@dataclass(frozen=True)
class Part:
    receiver: Node
    path: PurePosixPath
    cancel: Cancel

    def clear(self) -> None:
        """Remove the part, with any engine's journal, mark or temporary file."""
        self._find("-delete")

    def mark(self, engine: str) -> None:
        self._run("touch", "--", f"{self.path}.{engine}")

    def is_marked(self, engine: str) -> bool:
        return bool(self._find("-name", f"{self.path.name}.{engine}"))

    def written(self) -> int:
        """The bytes that have arrived, in any file and in any order.

        A file's length includes holes and its blocks include reserved space, so the smaller one
        counts.
        """
        files = (line.split() for line in self._find("-printf", r"%s %b\n").splitlines())
        return sum(min(int(length), int(blocks) * _BLOCK) for length, blocks in files)

    def _find(self, *action: str) -> str:
        others = [word for name in _NOT_THE_TOOLS for word in ("!", "-name", name)]
        here = [str(self.path.parent), "-maxdepth", "1", "-ignore_readdir_race", "-type", "f"]
        return self._run("find", *here, *others, *action)

    def _run(self, *argv: str) -> str:
        node = self.receiver
        result = Run(node.site.spool, argv).call(node.agent, self.cancel)
        if result.status:
            raise TemporaryError(
                f"{node.title}: {argv[0]} failed ({printable(result.output.strip())}): "
                "check the spool, and that GNU findutils is installed",
                Code.ENGINE_FAILED,
            )
        return result.output
