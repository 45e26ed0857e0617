"""Files on the Hugging Face Hub, and the client's cache of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from kernweave.support.errors import ModelError, one_line

HUB = "hf://"
# The client has a parser too, but only in releases that transformers 4 cannot be installed with.
_ADDRESS = re.compile(
    r"hf://(?:(?P<type>model|dataset|space|bucket)s/)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?P<path>(?:/[^/]+)*)/?"
)


class Address(NamedTuple):
    """A repository on the hub, or a file in one."""

    type: str
    repository: str
    revision: str | None
    path: str  # It is empty for the repository itself.

    def __str__(self) -> str:
        prefix = "" if self.type == "model" else f"{self.type}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{HUB}{prefix}{self.repository}{revision}/{self.path}".removesuffix("/")


def parse_address(address: str) -> Address:
    if not (found := _ADDRESS.fullmatch(address)):
        raise ModelError(f"{address}: a hub address is hf://owner/repo/file")
    if found["type"] == "bucket":
        raise ModelError(f"{address}: models are read from repositories, not from buckets")
    revision = found["revision"] and unquote(found["revision"])
    return Address(found["type"] or "model", found["repository"], revision, found["path"][1:])


def _reason(error: BaseException) -> str:
    """Returns why a download failed.

    The client blames the connection for most refusals, and keeps the hub's answer as the cause.
    """
    from huggingface_hub.errors import HfHubHTTPError

    if not isinstance(error, HfHubHTTPError) and isinstance(error.__cause__, HfHubHTTPError):
        error = error.__cause__
    return one_line(error)


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors share no base class with its transport's.
        raise ModelError(f"{name}: cannot download it: {_reason(error)}") from None


def _download(uri: Address, name: str) -> Path:
    from huggingface_hub import hf_hub_download  # A local model does not pay for this import.

    with _downloading(name):
        where: dict[str, Any] = {"repo_type": uri.type, "revision": uri.revision}
        return Path(hf_hub_download(uri.repository, uri.path, **where))


def listed_files(uri: Address) -> list[str]:
    """Returns the paths of a repository's files or, without the hub, of those in the cache."""
    from huggingface_hub import list_repo_files, snapshot_download

    where: dict[str, Any] = {"repo_type": uri.type, "revision": uri.revision}
    try:
        with _downloading(str(uri)):
            return list(list_repo_files(uri.repository, **where))
    except ModelError:
        with suppress(Exception):
            folder = Path(snapshot_download(uri.repository, local_files_only=True, **where))
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        raise


class HubFile(NamedTuple):
    """A downloaded file. Its neighbours come from the same commit, even if the branch moves on."""

    uri: Address  # Its revision is that commit.
    path: Path

    @staticmethod
    def download(address: str) -> HubFile:
        if not (uri := parse_address(address)).path:
            raise ModelError(f"{address}: a hub address is hf://owner/repo/file")
        path = _download(uri, address)
        # The cache keeps a file as snapshots/COMMIT/PATH.
        commit = path.parents[len(PurePosixPath(uri.path).parts) - 1].name
        return HubFile(uri._replace(revision=commit), path)

    @property
    def _folder(self) -> PurePosixPath:
        return PurePosixPath(self.uri.path).parent

    def neighbour(self, location: str) -> Path:
        uri = self.uri._replace(path=str(self._folder / location))
        return _download(uri, str(uri))

    def folder_with(self, patterns: Sequence[str]) -> Path:
        """Downloads the neighbours that match a pattern, and returns the file's folder."""
        from huggingface_hub import constants, snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class TransientBar(tqdm):
            """A progress bar that shows only on a terminal and then clears.

            Most runs fetch nothing.
            """

            def __init__(self, *arguments: Any, **options: Any) -> None:
                start: Any = super().__init__
                start(*arguments, **options | {"disable": None, "leave": False})

        with _downloading(str(self.uri._replace(path=""))):
            snapshot_download(
                self.uri.repository,
                repo_type=self.uri.type,
                revision=self.uri.revision,
                allow_patterns=[str(self._folder / pattern) for pattern in patterns],
                # Some clients list a commit even when offline.
                local_files_only=constants.HF_HUB_OFFLINE,
                tqdm_class=TransientBar,
            )
        return self.path.parent


def blob_folders(folder: Path) -> list[Path]:
    """Returns where the files of a folder in a hub cache really lie, since each is only a link.

    That is the repository's own `blobs`, or the one at the cache's top that repositories share.
    """
    repositories = [path.parent for path in folder.parents if path.name == "snapshots"]
    caches = [path.parent for path in repositories if "--" in path.name]
    return [(path / "blobs").resolve() for path in (*repositories, *caches)]
